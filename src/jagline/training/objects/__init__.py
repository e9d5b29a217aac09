"""The user's objects beyond their weights: the attributes, closures and globals that their code can reach.

`_reach.py` finds them. They are then watched for changes, saved in checkpoints, sent to workers and compared in reruns.
"""
