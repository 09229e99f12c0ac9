"""Tiny nnU-Net results folders with seeded weights, written without PyTorch, and an image for each."""

import io
import json
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np

ANSWERS = Path(__file__).with_name("answers.npz")
LABELS = {"background": 0, "cell": 1, "wall": 2}
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "rim": 3, "ignore": 4}
FEATURES = (3, 3, 5)
ZSCORE = "ZScoreNormalization"


@dataclass(frozen=True)
class Case:
    """Sizes are nnU-Net's: the image's before the transposition, and all others after it."""

    shape: tuple = (1, 21, 26)
    patch: tuple = (12, 16)
    schemes: tuple = (ZSCORE,)
    is_masked: bool = False
    is_residual: bool = False
    is_old: bool = False
    has_batch_norm: bool = False
    inherits: bool = False
    has_margin: bool = False
    """Whether the image has zeros around it, and a hole of zeros."""
    forward: tuple = (0, 1, 2)
    spacing: tuple | None = None
    image_spacing: tuple | None = None
    mirrored: tuple | None = (0, 1)
    folds: tuple = (0,)
    labels: dict = field(default_factory=lambda: LABELS)

    @property
    def strides(self):
        return [[1, 1], [2, 2], [1, 2]] if len(self.patch) == 2 else [[1, 1, 1], [1, 2, 2], [2, 1, 2]]

    @property
    def kernels(self):
        return [[3, 3], [3, 3], [1, 3]] if len(self.patch) == 2 else [[1, 3, 3], [3, 3, 1], [3, 3, 3]]

    @property
    def features(self):
        return (3, 5, 5) if self.is_old else FEATURES


VOLUME = {"shape": (7, 11, 13), "patch": (4, 8, 12), "mirrored": (0, 2)}
CASES = {
    "folds": Case(folds=(0, 1, 3)),
    "fold_all": Case(folds=("all",), mirrored=None, inherits=True, schemes=("NoNormalization",)),
    "old_plans": Case(is_old=True, schemes=("RescaleTo01Normalization",), shape=(1, 9, 26)),
    "residual": Case(is_residual=True, schemes=("RGBTo01Normalization",) * 3, mirrored=(1,)),
    "residual_3d": Case(**VOLUME, is_residual=True, is_old=True),
    "batch_norm": Case(has_batch_norm=True),
    "ct": Case(schemes=("CTNormalization", ZSCORE)),
    "regions": Case(labels=REGIONS, has_margin=True),
    "transposed": Case(**VOLUME, forward=(2, 0, 1)),
    "transposed_2d": Case(shape=(14, 3, 19), forward=(1, 0, 2), mirrored=(0,)),
    "planes_of_a_volume": Case(shape=(4, 15, 20), has_margin=True),
    "cropped": Case(has_margin=True),
    "masked": Case(has_margin=True, is_masked=True, schemes=(ZSCORE, ZSCORE)),
    "masked_3d": Case(**VOLUME, has_margin=True, is_masked=True),
    "resampled": Case(spacing=(0.5, 0.5), image_spacing=(999, 0.7, 0.4), has_margin=True),
    "resampled_3d": Case(**VOLUME, spacing=(0.8, 0.5, 0.5), image_spacing=(0.6, 0.7, 0.6)),
    "anisotropic": Case(**VOLUME, spacing=(2.0, 0.5, 0.5), image_spacing=(3.0, 0.4, 0.6)),
    "anisotropic_transposed": Case(**VOLUME, forward=(1, 0, 2), spacing=(2.0, 0.5, 0.5), image_spacing=(0.6, 1.5, 0.4)),
}


def image(case):
    """Uint8 (channel, z, y, x)."""
    pixels = np.random.RandomState(0).randint(1, 256, (len(case.schemes), *case.shape)).astype(np.uint8)
    if case.has_margin:
        depth, rows, cols = case.shape
        pixels[..., :2, :] = pixels[..., -3:] = pixels[..., :4, :3] = 0
        pixels[:, depth // 2, rows // 2 : rows // 2 + 2, cols // 2] = 0
        if depth > 1:
            pixels[:, 0] = 0
    return pixels


def weights(case, seed):
    """The network's state dict, with each weight under all the names that PyTorch gives it."""
    random, state, axes = np.random.RandomState(seed), OrderedDict(), len(case.patch)

    def convolution(name, first, second, kernel, biases):
        state[f"{name}.weight"] = random.normal(0, (first * np.prod(kernel)) ** -0.5, (first, second, *kernel))
        if biases:
            state[f"{name}.bias"] = random.normal(0, 0.2, biases)

    def layer(name, inputs, outputs, kernel, has_bias=True):
        convolution(f"{name}.conv", outputs, inputs, kernel, has_bias and outputs)
        for part in ("weight", "bias", *["running_mean", "running_var"] * case.has_batch_norm):
            state[f"{name}.norm.{part}"] = random.uniform(0.5, 1.5, outputs) - (part in ("bias", "running_mean"))
        for key in [key for key in state if key.startswith(f"{name}.")]:
            part, _, rest = key.removeprefix(f"{name}.").partition(".")
            state[f"{name}.all_modules.{int(part == 'norm')}.{rest}"] = state[key]

    channels = len(case.schemes)
    if case.is_residual:
        layer("encoder.stem.convs.0", channels, channels := case.features[0], case.kernels[0])
    for stage, (features, kernel, stride) in enumerate(zip(case.features, case.kernels, case.strides, strict=True)):
        for index in range(1 + stage % 2):
            if case.is_residual:
                block = f"encoder.stages.{stage}.blocks.{index}"
                layer(f"{block}.conv1", channels, features, kernel)
                layer(f"{block}.conv2", features, features, kernel)
                if channels != features:
                    layer(f"{block}.skip.{int(max(stride) > 1)}", channels, features, [1] * axes, has_bias=False)
            else:
                layer(f"encoder.stages.{stage}.0.convs.{index}", channels, features, kernel)
            channels = features
    state |= {f"decoder.{key}": value for key, value in state.items()}
    for stage, features in enumerate(case.features[-2::-1]):
        convolution(f"decoder.transpconvs.{stage}", channels, features, case.strides[-1 - stage], features)
        for index in range(1 + stage):
            inputs = features if index else 2 * features
            layer(f"decoder.stages.{stage}.convs.{index}", inputs, features, case.kernels[-2 - stage])
        convolution(f"decoder.seg_layers.{stage}", 3, channels := features, [1] * axes, 3)
    return state


def plans(case):
    axes, name = len(case.patch), "ResidualEncoderUNet" if case.is_residual else "PlainConvUNet"
    own = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": case.patch,
        "spacing": case.spacing or [1.0] * axes,
        "normalization_schemes": case.schemes,
        "use_mask_for_norm": [case.is_masked] * len(case.schemes),
    }
    for part, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        orders = {"is_seg": part == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        own |= {f"resampling_fn_{part}": "resample_data_or_seg_to_shape", f"resampling_fn_{part}_kwargs": orders}
    if case.is_old:
        own |= {"UNet_class_name": name, "UNet_base_num_features": 3, "unet_max_num_features": 5}
        own |= {"n_conv_per_stage_encoder": [1, 2, 1], "n_conv_per_stage_decoder": [1, 2], "num_pool_per_axis": []}
        own |= {"pool_op_kernel_sizes": case.strides, "conv_kernel_sizes": case.kernels}
    else:
        arguments = {"n_stages": 3, "features_per_stage": FEATURES, "conv_op": f"torch.nn.Conv{axes}d"}
        arguments |= {"kernel_sizes": case.kernels, "strides": case.strides, "n_conv_per_stage_decoder": [1, 2]}
        arguments |= {"n_blocks_per_stage" if case.is_residual else "n_conv_per_stage": [1, 2, 1], "conv_bias": True}
        arguments |= {"norm_op": f"torch.nn.InstanceNorm{axes}d", "norm_op_kwargs": {"eps": 1e-3, "affine": True}}
        arguments |= {"nonlin": "torch.nn.LeakyReLU", "nonlin_kwargs": {"negative_slope": 0.2}}
        own["architecture"] = {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
        }
    heirs = {"parent": own | {"patch_size": [64] * axes}, "own": {"inherits_from": "parent", "patch_size": case.patch}}
    stored = {"mean": 120.0, "std": 50.0, "percentile_00_5": 30.0, "percentile_99_5": 200.0}
    return {
        "dataset_name": "Dataset001_Tiny",
        "original_median_shape_after_transp": [case.shape[axis] for axis in case.forward],
        "transpose_forward": case.forward,
        "transpose_backward": np.argsort(case.forward).tolist(),
        "configurations": heirs if case.inherits else {"own": own},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): stored for channel in range(3)},
    }


class FloatStorage:
    __module__ = "torch"


def _rebuild_tensor_v2():
    """Only its name is saved."""


_rebuild_tensor_v2.__module__ = "torch._utils"


def save(content, path):
    """As `torch.save` does, with arrays for tensors."""
    storages, stream = [], io.BytesIO()

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            values = np.asfortranarray(value, "<f4")  # Strides other than the usual ones, after an offset.
            storages.append(bytearray(4) + values.tobytes("F"))
            steps = tuple(step // 4 for step in values.strides)
            return _rebuild_tensor_v2, (storages[-1], 1, values.shape, steps, False, OrderedDict())

        def persistent_id(self, value):
            if isinstance(value, bytearray):
                return "storage", FloatStorage, str(len(storages) - 1), "cuda:0", len(value) // 4
            return None

    names = types.SimpleNamespace(FloatStorage=FloatStorage, _rebuild_tensor_v2=_rebuild_tensor_v2)
    with patch.dict(sys.modules, {"torch": names, "torch._utils": names}):
        Pickler(stream, 2).dump(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", stream.getvalue())
        archive.writestr("archive/version", "3")
        for key, storage in enumerate(storages):
            archive.writestr(f"archive/data/{key}", bytes(storage))


def checkpoint(case, seed=0):
    return {
        "network_weights": weights(case, seed),
        "optimizer_state": {"state": {0: {"momentum_buffer": np.ones(5)}}},
        "_best_ema": np.float32(0.9),
        "init_args": {"configuration": "own"},
        "trainer_name": "nnUNetTrainerBN" if case.has_batch_norm else "nnUNetTrainer",
        "inference_allowed_mirroring_axes": case.mirrored,
    }


def write(case, folder):
    for seed, fold in enumerate(case.folds):
        save(checkpoint(case, seed), folder / f"fold_{fold}/checkpoint_final.pth")
    dataset = {"channel_names": dict(enumerate(case.schemes)), "labels": case.labels, "regions_class_order": [1, 3, 2]}
    (folder / "dataset.json").write_text(json.dumps(dataset))
    (folder / "plans.json").write_text(json.dumps(plans(case)))
    return folder
