"""DiffsampScheduler in every diffusers pipeline that has a tiny model: python -m benchmarks.survey --help."""
