"""The job of own_model.py inside a Ray `TorchTrainer`.

python ray_train.py ADDRESS
"""

import sys
from pathlib import Path

import own_model
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

runs = Path("runs").absolute()  # on storage that all nodes share

ray.cloudpickle.register_pickle_by_value(own_model)
ray.init(address=sys.argv[1])
TorchTrainer(
    lambda: own_model.train(f"{runs}/own-model"),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=f"{runs}/ray"),
).fit()
