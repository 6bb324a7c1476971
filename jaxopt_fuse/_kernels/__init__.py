"""A loop's step, as one CUDA kernel for the whole loop. Nothing here knows of passes.

`flatten` writes the step in the operations that `rules` can give element by element. `rows` finds
the axes along which it never mixes values, and `mapping` chooses how many threads take a row.
`writer` and `source` make the CUDA C++, which `nvrtc` compiles and `launch` calls.
"""
