"""The kernel for tables, whose warps and weights are learnt by gradients, and its solver in the primal."""
