"""What a model predicts: a `Target`, made of one `Label` for each column, whose kinds may differ."""

from jagline.features._targets._binary import Binary, sigmoid
from jagline.features._targets._classes import Classes
from jagline.features._targets._label import TASKS, Label
from jagline.features._targets._ranking import Ranking
from jagline.features._targets._regression import Regression
from jagline.features._targets._target import Target

__all__ = ["TASKS", "Binary", "Classes", "Label", "Ranking", "Regression", "Target", "sigmoid"]
