"""A client of the coordinator's job API. It returns the protobuf messages of `dsv.v1`."""

from dsv.client.job_client import Client, JobFailedError, ServiceError

__all__ = ["Client", "JobFailedError", "ServiceError"]
