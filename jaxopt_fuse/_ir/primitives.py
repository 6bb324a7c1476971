"""What we know about primitives. One that is in no table here is replayed where it stands."""

# Each result element depends on the same element of each operand. An operand may be a scalar or
# have axes of length one, which broadcast.
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not
    one_minus_square or population_count pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient
    sub tan tanh xor
    """.split()  # noqa: SIM905
)

# Those of them that take a processor about a cycle.
ARITHMETIC = frozenset(
    """
    abs add add_any and clamp convert_element_type copy eq ge gt le lt max min mul ne neg not or
    select_n sign square stop_gradient sub xor
    """.split()  # noqa: SIM905
)

# Elements are moved or repeated, and none is computed.
REARRANGING = frozenset(
    """
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather iota pad reshape rev
    slice split squeeze stack tile transpose unstack
    """.split()  # noqa: SIM905
)

REDUCTIONS = frozenset(
    """
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
    """.split()  # noqa: SIM905
)

MATMULS = frozenset({"dot_general", "conv_general_dilated"})

# Functions of a key alone, so a stream is the same wherever they run.
RANDOM = frozenset(
    """
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap threefry2x32
    """.split()  # noqa: SIM905
)

# Safe to merge with a twin, to repeat and to move. This is a list of what is allowed, because a
# declared lack of effects proves nothing: `pure_callback` declares none.
PURE = (
    ELEMENTWISE
    | REARRANGING
    | REDUCTIONS
    | MATMULS
    | RANDOM
    | {"bitcast_convert_type", "cummax", "cummin", "cumprod", "cumsum", "pvary"}
)

ADDITIONS = frozenset({"add", "add_any"})
SHARD_SUMS = frozenset({"psum", "psum_invariant"})
VIEWS = frozenset({"reshape", "squeeze", "transpose"})
RELABELLING = frozenset({"pvary", "reshard", "sharding_constraint"})

# Linear, and with no rounding: a sum over steps may be taken before one of these or after it.
LINEAR = (
    RELABELLING
    | VIEWS
    | frozenset("broadcast_in_dim concatenate copy neg pad rev slice split stack unstack".split())  # noqa: SIM905
)

# These fuse into their readers, so computing one again beats storing it.
CHEAP = ELEMENTWISE | REARRANGING | {"bitcast_convert_type", "empty", "empty2", "name", "pvary"}

# These may run in another order, in another loop, or for all steps at once. The others among them
# are costly: each needs a kernel of its own.
MOVABLE = PURE | CHEAP | SHARD_SUMS | RELABELLING | {"scatter", "scatter-add", "sort", "top_k"}

CONTROL_FLOW = frozenset({"cond", "scan", "while"})

# Run one body once, on their operands in order. We keep them whole, for the derivative, barrier
# or shardings that they carry.
CALLS = frozenset(
    """
    closed_call custom_jvp_call custom_vjp_call eval_jaxpr jit remat2 shard_map
    """.split()  # noqa: SIM905
)

# Running one of these again in its place gives the same result, if all in its bodies do and it
# has no `dropout_rate`: a vendor's kernel draws that mask from a counter of its own.
REPEATABLE = MOVABLE | frozenset(
    """
    all_gather axis_index cholesky cumlogsumexp custom_linear_solve custom_partitioning
    custom_vmap_call dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd_wrapper
    dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd_wrapper fft fused_attention lu
    optimization_barrier platform_index pmax pmin ppermute reduce_window_max reduce_window_min
    reduce_window_sum scaled_matmul_wrapper scatter_add triangular_solve
    """.split()  # noqa: SIM905
)
