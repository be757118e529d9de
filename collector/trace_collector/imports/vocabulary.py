"""What the categories and names of every generation of Kineto mean."""

import re
from enum import IntEnum, auto


class Kind(IntEnum):
    OTHER = auto()
    UNCATEGORISED = auto()  # As all that Ascend's device does.
    STEP = auto()
    OPERATOR = auto()
    ANNOTATION = auto()
    LEGACY_PYTHON = auto()
    MODULE = auto()
    BACKWARD = auto()  # Made up, to hold what autograd ran.
    FRAME = auto()
    RUNTIME = auto()
    KERNEL = auto()
    MEMCPY = auto()
    MEMSET = auto()


class Topic(IntEnum):
    NONE = auto()
    LOADER = auto()
    COLLECTIVE = auto()
    OTHER_COLLECTIVE = auto()  # Communication too, but no node of the call tree.
    OPTIMIZER_STEP = auto()
    OPTIMIZER = auto()
    AUTOGRAD = auto()
    WRAPPER = auto()
    LIGHTNING_ACTION = auto()


ON_HOST = (Kind.STEP, Kind.OPERATOR, Kind.ANNOTATION, Kind.LEGACY_PYTHON, Kind.MODULE)
ON_DEVICE = (Kind.KERNEL, Kind.MEMCPY, Kind.MEMSET)
COLLECTIVES = (Topic.COLLECTIVE, Topic.OTHER_COLLECTIVE)
# Annotations on other topics are left out of the tree, and operators on these get no table row.
TREE_TOPICS = (Topic.LOADER, Topic.COLLECTIVE, Topic.OPTIMIZER_STEP, Topic.LIGHTNING_ACTION)
NO_ROW_TOPICS = (
    *(Topic.LOADER, Topic.OPTIMIZER_STEP, Topic.OPTIMIZER),
    *(Topic.WRAPPER, Topic.LIGHTNING_ACTION),
)

STEP_NAME = re.compile(r"ProfilerStep#([0-9]{1,15})")
# As Lightning, and a capture, mark a module's call: its class and its path.
MODULE_LABEL = re.compile(r"(?:\[pl\])?\[module\](.*?)(?:: (.*))?", re.S)
DATA_PARALLEL, DISTRIBUTED = "DataParallel.forward", "DistributedDataParallel.forward"

_RUNTIMES = ("cuda", "mtia", "xpu", "glow", "privateuse1")
_KINDS = {
    "": Kind.UNCATEGORISED,
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    "user_annotation": Kind.ANNOTATION,
    "python": Kind.LEGACY_PYTHON,
    "python_function": Kind.FRAME,
    **dict.fromkeys(("runtime", "cuda_driver", *(f"{r}_runtime" for r in _RUNTIMES)), Kind.RUNTIME),
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("memcpy", "gpu_memcpy"), Kind.MEMCPY),
    **dict.fromkeys(("memset", "gpu_memset"), Kind.MEMSET),
}
_HOST_TOPICS = {
    Topic.LOADER: r"enumerate\(DataLoader\)#.*\.__next__$|enumerate\(DataPipe\)#",
    Topic.COLLECTIVE: r"(nccl|gloo):(broadcast|reduce|all_reduce|all_gather|reduce_scatter)$",
    Topic.OTHER_COLLECTIVE: r"(nccl|gloo):\w",
    Topic.OPTIMIZER_STEP: r"Optimizer\.step",
    Topic.OPTIMIZER: r"Optimizer\.",
    Topic.AUTOGRAD: r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward[0-9]*$",
    Topic.WRAPPER: r"(Distributed)?DataParallel\.forward$",
    Topic.LIGHTNING_ACTION: r"\[pl\]\[profile\]",
}
_HOST_TOPIC = re.compile("|".join(f"(?P<{t.name}>{regex})" for t, regex in _HOST_TOPICS.items()))
_COMMUNICATION_KERNEL = re.compile(r"(void )?(nccl|rccl|hcom_)")

_TENSOR_CORE_KERNEL = re.compile(
    "h884|s884|h1688|s1688|c1688|hmma|i8816|16816|conv1x1|conv2d_c1_k1|direct_group"
    "|dgrad_1x1_stride_2x2|first_layer_wgrad_kernel"
    "|xmma_(gemm|implicit_gemm|sparse_conv|sparse_gemm|warp_specialized_implicit_gemm)"
    # Later names that spell out a Tensor Core instruction or operation class.
    "|tensorop|TensorOp|wmma|gmma|GMMA|UMMA|_tensor[0-9]+x[0-9]+x[0-9]+"
)
_CONVOLUTIONS = (
    r"_?convolution|conv(_transpose)?[123]d|conv_tbc"
    r"|cudnn_convolution(_transpose)?(_backward(_input|_weight)?)?"
)
_PRODUCTS = r"linear|(chain_)?matmul|linalg_multi_dot|b?mm|mv|add(mm_?|mv|r|bmm)|baddbmm"
_CELLS = r"prelu|(_thnn_fused_)?(lstm|gru)_cell|rnn_(tanh|relu)_cell"
_ELIGIBLE_OPERATOR = re.compile(
    rf"aten::({_CONVOLUTIONS}|{_PRODUCTS}|{_CELLS})|BmmBackward0"
    r"|(Mm|Mv|Addmm|Addmv|Addbmm|CudnnConvolution(Transpose)?)Backward"
)


def classify(category: str, name: str) -> tuple[Kind, Topic]:
    kind = _KINDS.get(category.lower(), Kind.OTHER)
    if kind in (Kind.OPERATOR, Kind.ANNOTATION):
        if STEP_NAME.fullmatch(name):
            return Kind.STEP, Topic.NONE
        if MODULE_LABEL.fullmatch(name):
            return Kind.MODULE, Topic.NONE
        found = _HOST_TOPIC.match(name)
        return kind, Topic[found.lastgroup or ""] if found else Topic.NONE
    if kind in (Kind.KERNEL, Kind.UNCATEGORISED) and _COMMUNICATION_KERNEL.match(name):
        return kind, Topic.COLLECTIVE
    return kind, Topic.NONE


def uses_tensor_cores(kernel: str) -> bool:
    return _TENSOR_CORE_KERNEL.search(kernel) is not None


def could_use_tensor_cores(operator: str) -> bool:
    return _ELIGIBLE_OPERATOR.fullmatch(operator) is not None
