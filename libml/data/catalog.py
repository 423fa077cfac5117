"""The benchmarks, the prototype sets, and the grammar of `NAME.SEED@SIZE-VALID`."""

import re
from dataclasses import dataclass

from libml.errors import UserError

_DIGIT_CLASSES = tuple("0123456789")
_CIFAR100_CLASSES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile
cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp
lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake
spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
train trout tulip turtle wardrobe whale willow_tree wolf woman worm"""
STAR_CLASSES = "1 star", "2 stars", "3 stars", "4 stars", "5 stars"
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_FASHION_CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle_boot"
_STL10_CLASSES = "airplane bird car cat deer dog horse monkey ship truck"
# FixMatch's SVHN records store the digit minus one, and 9 for the digit 0.
_SVHN_CLASSES = _DIGIT_CLASSES[1:] + _DIGIT_CLASSES[:1]


@dataclass(frozen=True)
class Benchmark:
    """A published dataset."""

    name: str
    classes: tuple[str, ...]
    image_size: int  # in pixels; 0 for texts
    channel_count: int
    mirror: bool  # whether a horizontal flip preserves the class
    labeled_parts: tuple[str, ...] = ("train",)
    unlabeled_parts: tuple[str, ...] = ()
    modality_name: str = "image"

    @property
    def source_name(self) -> str:
        """The name under which the published files and the TFRecords of whole parts are stored."""
        return self.name.removesuffix("_noextra")


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("digits", _DIGIT_CLASSES, 8, 1, False),
        Benchmark("mnist", _DIGIT_CLASSES, 28, 1, False),
        Benchmark("fashion_mnist", tuple(_FASHION_CLASSES.split()), 28, 1, True),
        Benchmark("cifar10", tuple(_CIFAR10_CLASSES.split()), 32, 3, True),
        Benchmark("cifar100", tuple(_CIFAR100_CLASSES.split()), 32, 3, True),
        Benchmark("svhn", _SVHN_CLASSES, 32, 3, False, labeled_parts=("train", "extra")),
        Benchmark("svhn_noextra", _SVHN_CLASSES, 32, 3, False),
        Benchmark(
            "stl10", tuple(_STL10_CLASSES.split()), 96, 3, True, unlabeled_parts=("unlabeled",)
        ),
        Benchmark("imdb", ("negative", "positive"), 0, 0, False, modality_name="text"),
        Benchmark("amazon5", STAR_CLASSES, 0, 0, False, modality_name="text"),
        Benchmark("yelp5", STAR_CLASSES, 0, 0, False, modality_name="text"),
    )
}

# Published indices, for the classes in sorted order (SVHN: the digits 0 to 9). The CIFAR-10 and
# SVHN sets are Smith and Conovaloff's. The digits set is model-picked by sight from the first 300.
PROTOTYPES = {
    "digitsp.1@10": (95, 208, 114, 145, 73, 82, 110, 84, 168, 191),
    "cifar10p.1@10": (165, 61, 108, 91, 58, 156, 104, 163, 106, 1),
    "cifar10p.2@10": (199, 105, 120, 101, 149, 182, 124, 152, 111, 53),
    "cifar10p.3@10": (213, 160, 138, 169, 34, 177, 210, 172, 190, 109),
    "cifar10p.4@10": (233, 176, 194, 33, 28, 198, 245, 289, 192, 225),
    "cifar10p.5@10": (199, 226, 138, 266, 343, 215, 326, 318, 216, 219),
    "cifar10p.6@10": (213, 105, 120, 101, 149, 182, 124, 152, 111, 1),
    "cifar10p.7@10": (233, 176, 194, 91, 28, 182, 245, 289, 192, 225),
    "svhnp.1@10": (215, 230, 98, 97, 288, 157, 21, 80, 266, 306),
    "svhnp.2@10": (317, 209, 216, 235, 287, 180, 351, 99, 210, 110),
    "svhnp.3@10": (108, 228, 27, 112, 26, 261, 333, 34, 342, 832),
    "svhnp.4@10": (318, 127, 87, 159, 179, 200, 194, 224, 192, 167),
}
DEFAULT_DATASET = "digits"
_LEAKED_SIZES = (60, 110, 210, 410)  # of the BOSS authors' self-training files
_SPLIT_PATTERN = re.compile(r"(?P<name>\w+)(\.(?P<seed>\d{1,9})@(?P<size>\d+))?(-(?P<valid>\d+))?")


@dataclass(frozen=True)
class Split:
    """A parsed `NAME.SEED@SIZE-VALID`."""

    benchmark: Benchmark
    is_prototype_set: bool
    seed: int  # or the number of the prototype set
    label_count: int | None  # None uses every label
    validation_size: int

    @property
    def family(self) -> str:
        """The benchmark's name, with the suffix "p" for a prototype set."""
        return self.benchmark.name + "p" * self.is_prototype_set

    @property
    def name(self) -> str:
        """The name in TFRecord file names, which omits the validation size."""
        return f"{self.family}.{self.seed}@{self.label_count}"


def parse_split(dataset: str) -> Split:
    """Parse a string such as "cifar10.1@40-1". Raises `UserError` if it is invalid."""
    match = _SPLIT_PATTERN.fullmatch("digitsp.1@10-0" if dataset == DEFAULT_DATASET else dataset)
    name = match["name"] if match else ""
    benchmark = BENCHMARKS.get(name.removesuffix("p"))
    if not match or not benchmark or (name != benchmark.name and not match["size"]):
        raise UserError(
            f"Unknown data set {dataset!r}. Write NAME.SEED@SIZE-VALID, such as mnist.1@10-1, or "
            f"cifar10p.3@10-1 for a prototype set. The names are {', '.join(BENCHMARKS)}."
        )
    size = int(match["size"]) if match["size"] else None
    split = Split(
        benchmark, name != benchmark.name, int(match["seed"] or 0), size, int(match["valid"] or 0)
    )
    if size is not None and size < len(benchmark.classes):
        raise UserError(
            f"{dataset} has {size} labels for {len(benchmark.classes)} classes, so a class would "
            f"have no label. Request at least {len(benchmark.classes)}."
        )
    if split.family in ("cifar10p", "svhnp") and size in _LEAKED_SIZES:
        raise UserError(
            f"{split.name} is the name of a self-training file from the BOSS authors' code, which "
            "contains the true labels of unlabeled images. Start from the 10-label set."
        )
    return split
