"""Checks and times everything on a GPU in one call. Start it with gpu_check.sh.

`plan` says what runs and `schedule` when. Each case runs in a `worker`, a pytest process that `plugin` steers, and its
verdict goes to `results`.
"""
