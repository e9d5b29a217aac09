"""A search for the ctr recipe's settings, in which Optuna prunes poor trials: python optuna_search.py TRAIN OUT"""

import sys

import optuna

import jagline as jl


def search(train: str, out: str, trials: int = 30) -> optuna.Study:
    def objective(trial: optuna.Trial) -> float:
        def report(event: jl.Event) -> None:
            if event.kind == "validation":
                trial.report(event.scores["logloss"], event.step)
                if trial.should_prune():
                    trial.set_user_attr("pruned", True)
                    event.stop()

        run = jl.train(
            "ctr",
            train=train,  # packed by the first trial, and found in the cache by the others
            out=f"{out}/trial-{trial.number}",
            lr=trial.suggest_float("lr", 0.002, 0.2, log=True),
            dropout=trial.suggest_float("dropout", 0, 0.5),
            dim=trial.suggest_categorical("dim", [8, 16]),
            callbacks=[report],
        )
        if trial.user_attrs.get("pruned"):
            raise optuna.TrialPruned
        return run.metrics["logloss"]

    pruner, sampler = optuna.pruners.MedianPruner(n_startup_trials=2), optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(direction="minimize", pruner=pruner, sampler=sampler)
    study.optimize(objective, n_trials=trials)
    return study


if __name__ == "__main__":
    print(search(*sys.argv[1:3]).best_params)
