"""Make a JAX train step faster and leaner without changing its maths."""
