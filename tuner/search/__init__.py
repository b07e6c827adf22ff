"""In order: `tune` starts a `run`, in which `allocation` picks kernels, `evolution` picks
their configs with the `learned_model`, and the `finalists` race.
"""
