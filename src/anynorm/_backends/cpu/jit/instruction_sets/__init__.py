"""How each instruction set moves and converts a vector. Nothing here changes a result.

`portable.py` has the interface, with an implementation that LLVM compiles for any processor. The
other files replace the parts for which their processors have something faster.
"""

from .avx2 import Avx2
from .avx512 import Avx512, Avx512Bf16, Avx512Vbmi
from .neon import Neon, NeonBf16
from .portable import InstructionSet

PORTABLE = InstructionSet()
AVX2 = Avx2()
AVX512 = Avx512()
AVX512_VBMI = Avx512Vbmi()
AVX512_BF16 = Avx512Bf16()
NEON = Neon()
NEON_BF16 = NeonBf16()
