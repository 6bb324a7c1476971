"""What we know about primitives. One that is in no table here is replayed where it stands."""

# Each result element depends on the same element of each operand. An operand may be a scalar or
# have axes of length one, which broadcast.
ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi
    ne neg nextafter not one_minus_square or polynomial population_count pow real reduce_precision
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sinpi sqrt square stop_gradient sub tan tanh tanpi xor
    """.split()  # noqa: SIM905
)

# Those of them that take a processor about a cycle.
ARITHMETIC = frozenset(
    """
    abs add add_any and clamp convert_element_type copy eq eq_to fmuladd ge gt le le_to lt lt_to max
    min mul ne neg not or select_n sign square stop_gradient sub xor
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

COMPARISONS = frozenset({"eq", "ne", "ge", "gt", "le", "lt"})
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

SCATTERS = frozenset({"scatter", *(f"scatter-{op}" for op in ("add", "max", "min", "mul", "sub"))})

# Elementwise too, but each sums a series or iterates, and so is too costly to repeat.
ITERATIVE = frozenset(
    "igamma igamma_grad_a igammac polygamma regularized_incomplete_beta zeta".split()  # noqa: SIM905
)

# These may run in another order, in another loop, or for all steps at once. The others among them
# are costly: each needs a kernel of its own.
MOVABLE = PURE | CHEAP | SHARD_SUMS | RELABELLING | SCATTERS | ITERATIVE | {"sort", "top_k"}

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
    all_gather all_to_all approx_top_k axis_index cholesky cholesky_update cumlogsumexp
    custom_linear_solve custom_partitioning custom_vmap_call dot_product_attention_bwd_wrapper
    dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd_wrapper
    dot_product_attention_fwd_wrapper eig eigh fft geqp3 geqrf hessenberg householder_product lu
    lu_pivots_to_permutation optimization_barrier ormqr platform_index pmax pmin ppermute qr
    ragged_all_to_all random_gamma reduce reduce_window reduce_window_max reduce_window_min
    reduce_window_sum rng_bit_generator scaled_matmul_wrapper scatter_add schur
    select_and_gather_add select_and_scatter select_and_scatter_add svd symmetric_product
    triangular_solve tridiagonal tridiagonal_solve
    fused_attention substituted_kernel
    """.split()  # noqa: SIM905
)
