"""A small Llama under Hugging Face's Trainer, under Accelerate alone, or generating. It downloads nothing."""

import argparse
import contextlib
import os
import random
import sys

import torch
import transformers
from accelerate import Accelerator
from timers import Timers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, Dataset

WORDS, LENGTH, BATCH = 2048, 96, 4


def make_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def make_model():
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, eos_token_id=None, **shape))


class Texts(Dataset):
    def __init__(self, count):
        self.count, self.tokenizer = count, make_tokenizer()
        self.text = " ".join(f"w{random.randrange(WORDS)}" for _ in range(2000))

    def __len__(self):
        return self.count

    def __getitem__(self, _):
        tokens = self.tokenizer(self.text, truncation=True, max_length=LENGTH)["input_ids"]  # mark: tokenize
        return {"input_ids": tokens, "labels": tokens}


def timing(timed, phase, function):
    def call(*arguments, **options):
        with timed(phase):
            return function(*arguments, **options)

    return call


def with_trainer(timed, folder):
    class Phases(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            timed.stop_if_asked()
            timed.switch("forward")

        def on_substep_end(self, *_, **__):
            timed.switch("forward")

        def on_step_end(self, *_, **__):
            timed.end_step()
            timed.switch("data")

    def backward(*arguments, **options):
        timed.switch("backward")
        Accelerator.backward(trainer.accelerator, *arguments, **options)
        timed.switch("optimizer")

    # The first line on stdout says that the job is ready.
    with contextlib.redirect_stdout(sys.stderr):
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=10**6,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=6,
            save_steps=6,
            save_total_limit=1,
            logging_steps=6,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            make_model(), arguments, train_dataset=Texts(10**5), eval_dataset=Texts(3 * BATCH), callbacks=[Phases()]
        )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.accelerator.backward = backward
    trainer.evaluate = timing(timed, "evaluation", trainer.evaluate)
    trainer._save_checkpoint = timing(timed, "checkpoint", trainer._save_checkpoint)
    trainer.train()


def with_accelerate(timed, _):
    accelerator, model = Accelerator(cpu=True), make_model()
    loader = DataLoader(Texts(10**7), 2 * BATCH, collate_fn=transformers.default_data_collator)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    timed.switch("data")
    for batch in loader:
        timed.stop_if_asked()
        with timed("forward"):
            loss = model(**batch).loss
        with timed("backward"):
            accelerator.backward(loss)
        with timed("optimizer"):
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        timed.end_step()


def generate(timed, _):
    model, texts = make_model().eval(), Texts(0)
    while True:
        with timed("data"):
            prompts = texts.tokenizer([texts.text] * BATCH, truncation=True, max_length=16, return_tensors="pt")
        with timed("forward"):
            model.generate(prompts["input_ids"], max_new_tokens=24, do_sample=True, top_p=0.9)  # mark: generate
        timed.end_step()


def main():
    loops = {"trainer": with_trainer, "accelerate": with_accelerate, "generate": generate}
    parser = argparse.ArgumentParser()
    parser.add_argument("timers")
    parser.add_argument("--loop", choices=loops, default="trainer")
    options = parser.parse_args()

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    loops[options.loop](Timers(options.timers), f"{options.timers}.out")


if __name__ == "__main__":
    main()
