"""All-reduce of a list of tensors from every device of the job."""

from distcore.runtime.batch.reducer import BatchAllReduce

__all__ = ["BatchAllReduce"]
