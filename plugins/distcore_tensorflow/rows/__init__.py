"""Sharded batches under data parallelism, which hold this rank's rows and act like the global batch.

Their tensors are ordinary ones with a tag. The program sees the shapes of the global batch, and each op that
it applies goes through a rule, eagerly or while it is traced. What the rules emit is ordinary code for one
rank, with differentiable collectives, so TensorFlow's own backward pass and compiled functions run as ever.

The gradient is the mean of the ranks' gradients. So the gradient with respect to a rank's rows is one
device's times the number of ranks.
"""
