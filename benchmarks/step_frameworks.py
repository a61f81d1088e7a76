"""A tiny model in each framework, for `benchmarks.steps`. It is paced and logged like `step_job`.

Usage: step_frameworks.py LOG FRAMEWORK
"""

import os
import sys
import threading
import time

import step_job
import torch
from step_job import TOTAL_STEPS

output, sys.stdout, steps = sys.stdout, sys.stderr, 0
log = open(sys.argv[1], "w", buffering=1)  # noqa: SIM115
SAMPLES = [{"x": torch.ones(8)}] * 10**5


def end_step(*_, **__):
    global steps
    time.sleep(step_job.sleep_s)
    print(time.time(), file=log)
    if (steps := steps + 1) == 4:
        print("ready", file=output, flush=True)


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def transformers():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    timer = type("Timer", (TrainerCallback,), {"on_optimizer_step": end_step})()
    options = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(f"{sys.argv[1]}.out", max_steps=TOTAL_STEPS, **options)
    Trainer(Model(8, 1), arguments, train_dataset=SAMPLES, callbacks=[timer]).train()


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(8, 1)

        def training_step(self, batch):
            end_step()
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-9)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_steps=TOTAL_STEPS, **options).fit(Module(), torch.utils.data.DataLoader(SAMPLES))


def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    timer = keras.callbacks.LambdaCallback(on_train_batch_end=end_step)
    batches = torch.utils.data.DataLoader([(torch.ones(8), torch.ones(1))] * 10**5)
    model.fit(batches, epochs=TOTAL_STEPS // len(batches), callbacks=[timer], verbose=0, shuffle=False)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), Model(8, 1)
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=1e-9), torch.utils.data.DataLoader(SAMPLES)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(TOTAL_STEPS // len(loader)):  # noqa: B007
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            end_step()


def xgboost():
    import xgboost

    timer = type("Timer", (xgboost.callback.TrainingCallback,), {"after_iteration": end_step})()
    xgboost.train({"nthread": 1}, xgboost.DMatrix([[0.0], [1.0]], [0, 1]), TOTAL_STEPS, callbacks=[timer])


if __name__ == "__main__":
    threading.Thread(target=step_job.follow_stdin, daemon=True).start()
    torch.set_num_threads(1)
    step_job.sleep_s = 0.005
    {each.__name__: each for each in (transformers, lightning, keras, accelerate, xgboost)}[sys.argv[2]]()
