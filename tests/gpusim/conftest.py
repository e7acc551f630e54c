import importlib.util

if importlib.util.find_spec("triton") is None:  # it has no build for macOS or Windows
    collect_ignore_glob = ["*"]
