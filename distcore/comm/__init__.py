"""Process groups, and what carries their tensors: a framework's engine, or shared memory."""
