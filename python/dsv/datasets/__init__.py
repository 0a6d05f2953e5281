"""Finds the videos and captions of a dataset, in whichever layout it comes."""
