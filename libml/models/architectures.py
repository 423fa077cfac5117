"""The from-scratch feature extractors: images (N, H, W, C) in [−1, 1] to features (N, D)."""

from collections.abc import Iterator
from dataclasses import dataclass

from keras import KerasTensor, layers

from libml.models.layers import LayerFactory

RESNET50_BLOCKS = 3, 4, 6, 3


@dataclass(frozen=True)
class Architecture:
    """A network's name, first-stage channels, blocks per stage, and number of stages."""

    name: str
    filters: int
    repeat: int
    scales: int

    def list_blocks(self) -> Iterator[tuple[int, int]]:
        """Yield each block's channels and stride."""
        for stage in range(self.scales):
            for block in range(self.repeat):
                yield self.filters << stage, 2 if stage and not block else 1


def build_small(x: KerasTensor, architecture: Architecture, factory: LayerFactory) -> KerasTensor:
    """Build a plain CNN for CPUs. Each stage downsamples first, which saves most of the time."""
    x = layers.ReLU()(factory.apply_batch_norm(factory.apply_conv(x, architecture.filters, 5, 2)))
    for filters, stride in list(architecture.list_blocks())[architecture.repeat :]:
        x = layers.ReLU()(factory.apply_batch_norm(factory.apply_conv(x, filters, 3, stride)))
    return layers.GlobalAveragePooling2D()(x)


def build_resnet10(
    x: KerasTensor, architecture: Architecture, factory: LayerFactory
) -> KerasTensor:
    """Build a shallow, wide ResNet after airbench's (Jordan, 2024), which suits a GPU.

    Only the stem runs at full resolution. Each stage halves the side and doubles the channels.
    """

    def apply_conv_block(x: KerasTensor, filters: int, stride: int = 1) -> KerasTensor:
        return layers.ReLU()(factory.apply_batch_norm(factory.apply_conv(x, filters, 3, stride)))

    x = apply_conv_block(x, architecture.filters)
    for stage in range(architecture.scales):
        filters = architecture.filters << stage + 1
        x = apply_conv_block(x, filters, 2)
        for _ in range(architecture.repeat):
            x = layers.Add()([x, apply_conv_block(apply_conv_block(x, filters), filters)])
    return layers.GlobalAveragePooling2D()(x)


def build_wide_resnet(
    x: KerasTensor, architecture: Architecture, factory: LayerFactory
) -> KerasTensor:
    """Build a pre-activation Wide ResNet."""

    def apply_preactivation(x: KerasTensor) -> KerasTensor:
        return layers.LeakyReLU(0.1)(factory.apply_batch_norm(x))

    x = factory.apply_conv(x, 16, 3)
    for index, (filters, stride) in enumerate(architecture.list_blocks()):
        activated = apply_preactivation(x)
        # As in FixMatch, only the first block's shortcut starts from the activated input.
        shortcut = activated if index == 0 else x
        if x.shape[-1] != filters or stride > 1:
            shortcut = factory.apply_conv(shortcut, filters, 1, stride)
        branch = factory.apply_conv(
            apply_preactivation(factory.apply_conv(activated, filters, 3, stride)), filters, 3
        )
        x = layers.Add()([shortcut, branch])
    return layers.GlobalAveragePooling2D()(apply_preactivation(x))


def build_shake_shake(
    x: KerasTensor, architecture: Architecture, factory: LayerFactory
) -> KerasTensor:
    """Build a Shake-Shake ResNet."""

    def build_branch(x: KerasTensor, filters: int, stride: int) -> KerasTensor:
        x = factory.apply_batch_norm(factory.apply_conv(layers.ReLU()(x), filters, 3, stride))
        return factory.apply_batch_norm(factory.apply_conv(layers.ReLU()(x), filters, 3))

    def build_shortcut(x: KerasTensor, filters: int, stride: int) -> KerasTensor:
        if stride > 1:
            x = layers.ReLU()(x)
            offset = layers.Cropping2D(((1, 0), (1, 0)))(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
            paths = [factory.apply_conv(path, filters // 2, 1, stride) for path in (x, offset)]
            return factory.apply_batch_norm(layers.Concatenate()(paths))
        return (
            x
            if x.shape[-1] == filters
            else factory.apply_batch_norm(factory.apply_conv(x, filters, 1))
        )

    x = factory.apply_conv(x, 16, 3)
    for filters, stride in architecture.list_blocks():
        mixed = factory.apply_shake(
            build_branch(x, filters, stride), build_branch(x, filters, stride)
        )
        x = layers.Add()([build_shortcut(x, filters, stride), mixed])
    return layers.GlobalAveragePooling2D()(x)


def build_resnet50(
    x: KerasTensor, architecture: Architecture, factory: LayerFactory
) -> KerasTensor:
    """Build ResNet-50, with each stage's stride in the 3 x 3 convolution."""

    def apply_conv_block(x: KerasTensor, filters: int, size: int, stride: int = 1) -> KerasTensor:
        return layers.ReLU()(factory.apply_batch_norm(factory.apply_conv(x, filters, size, stride)))

    # XLA has its second derivative, which Meta-T needs, only in float32.
    x = layers.MaxPooling2D(3, 2, "same", dtype="float32")(
        apply_conv_block(x, architecture.filters, 7, 2)
    )
    for stage, block_count in enumerate(RESNET50_BLOCKS):
        for block in range(block_count):
            filters, stride = architecture.filters << stage, 2 if stage and not block else 1
            branch = factory.apply_conv(
                apply_conv_block(apply_conv_block(x, filters, 1), filters, 3, stride),
                4 * filters,
                1,
            )
            shortcut = (
                x
                if block
                else factory.apply_batch_norm(factory.apply_conv(x, 4 * filters, 1, stride))
            )
            x = layers.ReLU()(layers.Add()([shortcut, factory.apply_batch_norm(branch)]))
    return layers.GlobalAveragePooling2D()(x)


FEATURE_EXTRACTORS = {
    "small": build_small,
    "resnet": build_wide_resnet,
    "shake": build_shake_shake,
    "resnet10": build_resnet10,
    "resnet50": build_resnet50,
}
