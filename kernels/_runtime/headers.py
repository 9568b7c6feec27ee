"""NVRTC has no C library. These stand in for the headers that kernels include out of habit."""

WIDTHS = {"char": 8, "short": 16, "int": 32, "long long": 64}


def macros(**values: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


def in_std(names: str) -> str:
    return "namespace std { " + "".join(f"using ::{name}; " for name in names.split()) + "}\n"


def from_cccl(header: str) -> str:
    return f"#include <cuda/std/{header}>\nnamespace std {{ using namespace ::cuda::std; }}\n"


STDINT = "".join(
    f"typedef signed {name} int{bits}_t; typedef unsigned {name} uint{bits}_t;\n" for name, bits in WIDTHS.items()
)
STDINT += "typedef long long intptr_t; typedef unsigned long long uintptr_t;\n"
STDINT += macros(INT8_MAX="127", INT16_MAX="32767", INT32_MAX="2147483647", INT64_MAX="9223372036854775807LL")
STDINT += macros(**{f"INT{bits}_MIN": f"(-INT{bits}_MAX - 1)" for bits in WIDTHS.values()})
STDINT += macros(UINT8_MAX="255", UINT16_MAX="65535", UINT32_MAX="4294967295U", UINT64_MAX="18446744073709551615ULL")

LIMITS = macros(CHAR_BIT="8", SCHAR_MAX="127", SHRT_MAX="32767", INT_MAX="2147483647")
LIMITS += macros(LONG_MAX="9223372036854775807L", LLONG_MAX="9223372036854775807LL")
LIMITS += macros(**{f"{name}_MIN": f"(-{name}_MAX - 1)" for name in ("SCHAR", "SHRT", "INT", "LONG", "LLONG")})
LIMITS += macros(UCHAR_MAX="255", USHRT_MAX="65535", UINT_MAX="4294967295U", ULLONG_MAX="18446744073709551615ULL")

MATH = macros(INFINITY="__builtin_bit_cast(float, 0x7f800000)", NAN="__builtin_bit_cast(float, 0x7fffffff)")
MATH += macros(FLT_MAX="3.402823466e+38f", FLT_MIN="1.175494351e-38f", FLT_EPSILON="1.192092896e-7f")
MATH += macros(DBL_MAX="1.7976931348623157e+308", DBL_MIN="2.2250738585072014e-308", HUGE_VALF="INFINITY")
MATH += macros(M_PI="3.141592653589793", M_E="2.718281828459045", M_LN2="0.6931471805599453")
MATH += macros(M_LOG2E="1.4426950408889634", M_SQRT2="1.4142135623730951", M_SQRT1_2="0.7071067811865476")

INTEGERS = " ".join(f"int{bits}_t uint{bits}_t" for bits in WIDTHS.values())
FUNCTIONS = "abs fabs fmin fmax fma sqrt exp exp2 log log2 log1p pow tanh erf floor ceil round rint isnan isinf"

HEADERS = {
    name: f"#pragma once\n{text}\n"
    for name, text in {
        "stdint.h": STDINT,
        "limits.h": LIMITS,
        "math.h": MATH,
        "climits": "#include <limits.h>",
        "cstdint": "#include <stdint.h>\n" + in_std(f"{INTEGERS} intptr_t uintptr_t size_t"),
        "cmath": "#include <math.h>\n" + in_std(FUNCTIONS),
        "cstddef": in_std("size_t ptrdiff_t"),
        "cuda_runtime.h": "#include <stdint.h>\n#include <limits.h>\n#include <math.h>",
        # The rest of the real one is for the host.
        "cuda.h": "#include <stdint.h>\ntypedef struct alignas(64) CUtensorMap_st { char opaque[128]; } CUtensorMap;",
        **dict.fromkeys(["float.h", "cfloat"], "#include <math.h>"),
        **dict.fromkeys(["assert.h", "cassert", "stddef.h", "stdio.h", "cstdio", "stdlib.h", "cstdlib"], ""),
        **{name: from_cccl(name) for name in ("limits", "type_traits", "utility")},
    }.items()
}
