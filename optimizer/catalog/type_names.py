"""What the name of an AWS, GCP or Azure machine type says about it."""

import re

_AWS = re.compile(r"(?P<family>(?P<letters>[a-z]+)\d[a-z\d-]*)\.(?P<size>[a-z\d-]+)")
_GCP = re.compile(r"[a-z]\d[a-z]?-(standard|high|mega|ultra|micro|small|medium)[a-z\d-]*")
_BURSTABLE = re.compile(
    r"t\d[a-z]*\.|\w+-flex\.|(standard_)?b\d|e2-(micro|small|medium)|[fg]1-", re.I
)
# Catalogues miss some: GCP's list the GPUs on rows of their own, and AWS's omit its own chips.
_ACCELERATED = re.compile(
    r"(p|g|gr|cg|f|dl|inf|trn|vt)\d[a-z\d-]*\.|(a\d[a-z]?|g[2-9])-|standard_(n|pb)", re.I
)

_STANDARD = re.compile(r"(im|is|[acdhimrtz])\d")

_GIB_PER_VCPU = {
    **{"a": 2, "c": 2, "m": 4, "r": 8, "z": 8},
    **dict.fromkeys(("c3", "c4", "g2"), 1.875),
    **dict.fromkeys(("m1", "m3"), 3.75),
    **dict.fromkeys(("cr1", "d2", "g3", "i2", "i3", "p3", "r3", "r4"), 7.625),
    **{"c5n": 2.625, "p2": 15.25, "x1": 15.25, "x1e": 30.5},
}
_T_FAMILY_GIB = {"nano": 0.5, "micro": 1, "small": 2, "medium": 4, "large": 8}
_IRREGULAR_VCPUS_AND_GIB = {
    "c1.medium": (2, 1.7),
    "c1.xlarge": (8, 7),
    "c4.8xlarge": (36, 60),
    "cc1.4xlarge": (16, 23),
    "cc2.8xlarge": (32, 60.5),
    "cg1.4xlarge": (16, 22.5),
    "d2.8xlarge": (36, 244),
    "hi1.4xlarge": (16, 60.5),
    "hs1.8xlarge": (16, 117),
    "m1.small": (1, 1.7),
    "m2.xlarge": (2, 17.1),
    "m2.2xlarge": (4, 34.2),
    "m2.4xlarge": (8, 68.4),
    "p2.16xlarge": (64, 732),
    "t1.micro": (1, 0.613),
}


def provider_spelling(name: str) -> str:
    """AWS and GCP know their types in lower case only."""
    lower = name.lower()
    return lower if _AWS.fullmatch(lower) or _GCP.fullmatch(lower) else name


def is_burstable(name: str) -> bool:
    return bool(_BURSTABLE.match(name))


def is_standard(name: str) -> bool:
    """Whether an AWS type counts against the quotas of the standard families."""
    return bool(_STANDARD.match(name.lower()))


def has_accelerator(name: str) -> bool:
    return bool(_ACCELERATED.match(name))


def guess_size(name: str) -> tuple[float | None, float | None]:
    """The vCPUs and the bytes of memory of an AWS type, each None if the name does not tell."""
    vcpus, gib = _IRREGULAR_VCPUS_AND_GIB.get(name) or _regular_vcpus_and_gib(name)
    return vcpus and float(vcpus), gib and gib * 2.0**30


def _regular_vcpus_and_gib(name: str) -> tuple[float | None, float | None]:
    if not (parts := _AWS.fullmatch(name)):
        return None, None
    family, letters, size = parts.group("family", "letters", "size")
    if letters == "t" and size in _T_FAMILY_GIB:
        gib = _T_FAMILY_GIB[size]
        return 1 if family == "t2" and gib <= 2 else 2, gib
    multiple = re.fullmatch(r"([1-9]\d{0,2})?xlarge", size)
    vcpus = 4 * int(multiple[1] or 1) if multiple else {"medium": 1, "large": 2}.get(size)
    gib_per_vcpu = 4 if letters == "t" else _GIB_PER_VCPU.get(family, _GIB_PER_VCPU.get(letters))
    return vcpus, vcpus and gib_per_vcpu and vcpus * gib_per_vcpu
