"""A Lightning run with validation, checkpoints and a logger. A callback times its phases."""

import argparse
import importlib
import sys
import time

import torch
import torch.nn.functional as F
from timers import Timers
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("timers")
parser.add_argument("--package", default="lightning.pytorch", choices=["lightning.pytorch", "pytorch_lightning"])
options = parser.parse_args()
pl = importlib.import_module(options.package)
timed = Timers(options.timers)
BATCH = 64


class Images(Dataset):
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return self.batches * BATCH

    def __getitem__(self, index):
        time.sleep(0.0002)  # mark: storage
        return torch.rand(3, 32, 32), index % 10


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        )
        self.head = nn.Sequential(nn.Linear(64 * 8 * 8, 768), nn.ReLU(), nn.Linear(768, 10))

    def loss(self, images, labels):
        features = self.features(images)  # mark: features
        return F.cross_entropy(self.head(features), labels)

    def training_step(self, batch):
        loss = self.loss(*batch)
        with timed("logging"):
            self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Phases(pl.Callback):
    def on_train_epoch_start(self, *_):
        timed.switch("data")

    def on_train_batch_start(self, *_):
        timed.stop_if_asked()
        timed.switch("forward")

    def on_before_zero_grad(self, *_):
        timed.switch("optimizer")

    def on_before_backward(self, *_):
        timed.switch("backward")

    def on_after_backward(self, *_):
        timed.switch("optimizer")

    def on_train_batch_end(self, *_):
        timed.end_step()
        timed.switch("data")

    def on_validation_start(self, *_):
        timed.switch("evaluation")

    def on_validation_end(self, *_):
        timed.switch("data")


class Checkpoint(pl.callbacks.ModelCheckpoint):
    def _save_checkpoint(self, *arguments):
        with timed("checkpoint"):
            super()._save_checkpoint(*arguments)


class Progress(pl.callbacks.TQDMProgressBar):
    def init_train_tqdm(self):
        # The first line on stdout says that the job is ready.
        return pl.callbacks.progress.tqdm_progress.Tqdm(file=sys.stderr)

    init_validation_tqdm = init_train_tqdm

    def on_train_batch_end(self, *arguments):
        with timed("logging"):
            super().on_train_batch_end(*arguments)


def main():
    torch.set_num_threads(1)
    folder = f"{options.timers}.out"
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=10**5,
        gradient_clip_val=1.0,
        log_every_n_steps=4,
        num_sanity_val_steps=0,
        enable_model_summary=False,
        logger=pl.loggers.CSVLogger(folder),
        callbacks=[Phases(), Progress(), Checkpoint(folder)],
    )
    trainer.fit(Classifier(), DataLoader(Images(8), BATCH), DataLoader(Images(2), BATCH))


if __name__ == "__main__":
    main()
