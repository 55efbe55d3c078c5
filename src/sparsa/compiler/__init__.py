"""Fusing, exporting and profiling whole models. Nothing here imports Dynamo until it is called."""
