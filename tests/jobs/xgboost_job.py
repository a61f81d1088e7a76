"""Ordinary XGBoost training with an evaluation set, over and over, that times its own phases."""

import sys

import numpy as np
import xgboost as xgb
from timers import Timers

PARAMETERS = {"objective": "binary:logistic", "max_depth": 8, "eval_metric": ["auc", "logloss"], "nthread": 1}


class TimedRounds(xgb.callback.TrainingCallback):
    def __init__(self, timed):
        self.timed = timed

    def before_training(self, model):
        # No callback runs between a round and its evaluation.
        model.eval_set = self.timed("evaluation")(model.eval_set)
        return model

    def before_iteration(self, model, epoch, evals_log):
        self.timed.stop_if_asked()
        return False

    def after_iteration(self, model, epoch, evals_log):
        self.timed.end_step()
        return False

    def after_training(self, model):
        del model.eval_set
        return model


def main():
    random = np.random.default_rng(0)
    features = random.random((150_000, 50), np.float32)
    labels = features[:, :10].sum(axis=1) + random.normal(size=len(features)) > 5
    timed = Timers(sys.argv[1])
    while True:
        with timed("data"):
            train = xgb.QuantileDMatrix(features, labels, nthread=1)  # mark: matrix
            held_out = xgb.QuantileDMatrix(features[:50_000], labels[:50_000], ref=train, nthread=1)
        with timed("compute"):
            options = {"evals": [(held_out, "held_out")], "callbacks": [TimedRounds(timed)], "verbose_eval": False}
            xgb.train(PARAMETERS, train, 40, **options)  # mark: train


if __name__ == "__main__":
    main()
