"""Build small test kernels. Imports CuPy late, once the tests know which one they get."""

from functools import cache


@cache
def kernel(source, name="k", options=()):
    import cupy

    code = f'#line 1 "test.cu"\n{source}'
    options = ("--std=c++17", *options)
    return cupy.RawModule(code=code, options=options, name_expressions=[name]).get_function(name)


def switch(bodies):
    """A C++ switch on `which`, a line a body. Cases share a kernel because compiling is slow."""
    cases = (f"case {n}: {{ {' '.join(body.split())} }} break;" for n, body in enumerate(bodies))
    return "switch (which) {\n" + "\n".join(cases) + "\n}"
