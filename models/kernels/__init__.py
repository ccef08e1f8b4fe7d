"""CPU kernels, compiled for the host by LLVM (from the llvmlite wheel) when a model loads.

Every output is summed in one fixed order, so a token's logits do not depend on the pass's width,
on its neighbours or on the number of threads.
"""
