"""Connects a training script to DSV's service. The same calls work with no cluster.

job = dsv.job.connect(attention)
if job.checkpoint:
    load(job.checkpoint)
for step in job.steps():
    loss = train(step)
    job.report(attention.step(), loss=loss)
    if job.should_save:
        with job.saving() as folder:
            save(folder)
"""

from dsv.job.job import Job, connect

__all__ = ["Job", "connect"]
