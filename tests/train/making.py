"""Small data sets in the real layouts, and a task that can be told to go wrong."""

import gzip
import os
import pickle
import socket
import struct
import time

import numpy as np

CUDNN_ERROR = "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"


def pictures(count, side, channels, seed):
    """Four classes, told apart by which quarter is bright."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, 4, count)
    pixels = random.integers(0, 128, (count, side, side, channels), np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        image[label * side // 4 : (label + 1) * side // 4] += 127
    return pixels, labels


def write_idx(folder):
    for part, count in (("train", 800), ("t10k", 150)):
        pixels, labels = pictures(count, 8, 1, count)
        images = b"\0\0\x08\x03" + struct.pack(">3I", count, 8, 8) + pixels.tobytes()
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        header = b"\0\0\x08\x01" + struct.pack(">I", count)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(header + bytes(labels.tolist()))


def write_open_image(folder, clients=6, each=8):
    """With both Oort's pickled map and FedScale's CSV lists."""
    from PIL import Image

    (folder / "client_data_mapping").mkdir(parents=True)
    (folder / "classTags").write_text("".join(f"m0{label}\n" for label in range(4)))
    for part, count in (("test", 8), ("train", clients * each)):
        (folder / part).mkdir()
        rows = ["client_id,sample_path,label_name,label_id"]
        for number, (image, label) in enumerate(zip(*pictures(count, 32, 3, count), strict=True)):
            Image.fromarray(image).save(folder / part / (name := f"{number:04x}__m0{label}.jpg"))
            rows.append(f"user-{number // each},{name},m0{label},{label}")
        (folder / "client_data_mapping" / f"{part}.csv").write_text("\n".join(rows))
    owners = {f"{number:04x}": number // each for number in range(clients * each)}
    (folder / "client_data_mapping/clientDataMap").write_bytes(pickle.dumps(owners))


def write_profiles(folder):
    random = np.random.default_rng(0)
    speeds = {
        number: {"computation": random.uniform(15, 199), "communication": random.uniform(1e3, 5e4)}
        for number in range(1, 30)
    }
    trace = {"active": [0, 5000], "inactive": [4000, 9000], "finish_time": 10_000, "model": "phone"}
    (folder / "client_device_capacity").write_bytes(pickle.dumps(speeds))
    (folder / "client_behave_trace").write_bytes(pickle.dumps(dict.fromkeys(range(1, 9), trace)))


def task(settings):
    """task_args: `fault` happens `where` (a host, GPU or rank), from forward pass `after` on."""
    import torch

    asked, calls = settings["task_args"], iter(range(10**9))
    places = f"{socket.gethostname()} {os.environ.get('DOUBLE_TORCH_DEVICE')}"
    rank, ranks = (os.environ.get(f"OMPI_COMM_WORLD_{word}") for word in ("RANK", "SIZE"))
    places += f" rank-{rank}-of-{ranks}"

    def sabotage(module, inputs):
        time.sleep(asked.get("pause_s", 0))
        if asked.get("where", "nowhere") in places and next(calls) >= asked.get("after", 0):
            if asked["fault"] == "hang":
                time.sleep(600)
            raise RuntimeError(CUDNN_ERROR)

    model = torch.nn.Sequential(
        torch.nn.Linear(64, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 4)
    )
    model.register_forward_pre_hook(sabotage)
    train, test = (
        (x.reshape(-1, 64) / 255, y) for x, y in (pictures(n, 8, 1, n) for n in (400, 50))
    )
    return {"model": model, "train_data": train, "test_data": test}
