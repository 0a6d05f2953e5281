"""`dsv prepare`: turns a dataset into the tensors and the manifest that a job trains on."""
