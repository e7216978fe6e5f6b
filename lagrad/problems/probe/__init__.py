"""The probe: a few uncounted calls that show whether a replica trains the user's own model.

`trial.probed` compares a copy with itself, with plain PyTorch on the user's objects, and with the readings of
another host or of the run's start. `watch.Watch` holds each worker to the outcome.
"""
