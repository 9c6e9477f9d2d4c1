"""The torch.compile backend, and all that imports torch._inductor. This module itself imports no torch.

backend     the ways in, and the graph pass that they install
passes      finds fusions, tunes the graph's problems together, and keeps the fusions that win
choices     at lowering, picks between our kernel, ATen and Inductor's templates for a plain GEMM
call        what the generated code calls
"""
