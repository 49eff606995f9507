"""Plain loads and stores, which move bits and convert nothing."""

from collections.abc import Sequence

from .trace import ADDRESS, Code, Type, Value

CACHE_LINE = 64


def load(address: Value, type: Type) -> Value:
    return address.code.emit(type, f"load {type}, {address}, align 1")


def store(address: Value, value: Value, whole: bool = False) -> None:
    """With `whole`, LLVM may not split the store or merge it with the instruction before it."""
    instruction = "store volatile" if whole else "store"
    address.code.do(f"{instruction} {value}, {address}, align 1")


def store_non_temporal(address: Value, value: Value) -> None:
    """Store past the caches. `address` must be aligned to the vector's size, or to a cache line."""
    alignment = min(CACHE_LINE, value.type.lanes * value.type.bits // 8)
    # Volatile, or LLVM merges it with the ordinary store of another branch.
    address.code.do(
        f"store volatile {value}, {address}, align {alignment}, !nontemporal !{{i32 1}}"
    )


def fence(code: Code) -> None:
    """Wait for non-temporal stores, which no weaker barrier orders."""
    code.do("fence seq_cst")


def row(code: Code, words: Sequence[Value]) -> Value:
    """Put some 64-bit words on the stack, and return their address."""
    address = code.entry.once(object(), lambda: code.emit(ADDRESS, f"alloca [{len(words)} x i64]"))
    for index, word in enumerate(words):
        store(address.advance(index, 8), word)
    return address
