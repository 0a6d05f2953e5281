"""Trials, which show what sparse attention gains and costs on a model before it is trained."""
