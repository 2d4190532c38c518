"""Writing the embeddings of DATA to a file."""

from collections import deque

from .._data import read_data
from .._distributed import Processes
from .._embedding import Runner, embed_samples, write_vectors
from .._errors import KSPDError
from .._files import StrPath, absolute, require_new_file, stamp_of
from .._models import fingerprint, own_model


def embed(source: StrPath, data: StrPath, out: StrPath, split: str | None, device: str | None) -> int:
    """Returns how many images were embedded."""
    if (target := absolute(out)).suffix.lower() != ".npz":
        raise KSPDError(f"The vectors go in a NumPy archive. Name it {target.stem}.npz.")
    processes = Processes.launched(device)
    processes.from_main(lambda: require_new_file(target))
    samples, model = read_data(data, split).samples, own_model(source)
    stamps = {sample.path: stamp_of(sample.path) for sample in samples} if processes.is_main else {}
    chunks = embed_samples(Runner.of(model, processes), samples, [])
    if not processes.is_main:
        deque(chunks, 0)
    return processes.from_main(lambda: write_vectors(target, chunks, model.embedding_size, fingerprint(model), stamps))
