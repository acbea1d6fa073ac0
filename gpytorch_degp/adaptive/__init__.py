"""Lets the model choose the runs: to reach an accuracy, or to find a failure probability."""

from .driver import learn, learn_failure
from .learner import Learner
from .result import Learned

__all__ = ["Learned", "Learner", "learn", "learn_failure"]
