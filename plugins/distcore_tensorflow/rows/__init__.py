"""Batches that look whole and hold this rank's rows, under data parallelism.

Their tensors are ordinary ones with a tag. The program sees the shapes of the global batch, and each op that
it applies goes through a rule, eagerly or while it is traced. What the rules emit is ordinary code for one
rank, with differentiable collectives, so TensorFlow's own backward pass and compiled functions run as ever.

The gradient is the mean of the ranks' gradients. So what flows back to a rank's rows is that of one device
times the number of ranks.
"""
