"""`kspd embed`: writing the embeddings of a set of images to a NumPy archive."""

from .._console import warn
from .._data import read_data, without_false_classes
from .._distributed import Processes
from .._embedding import UNFITTED, Runner, embed_samples, write_vectors
from .._errors import KSPDError
from .._files import StrPath, absolute, require_new_file, stamp_of
from .._models import fingerprint, load_model


def embed(
    source: StrPath,
    data: StrPath,
    out: StrPath,
    split: str | None,
    device: str | None,
) -> int:
    """Embed `data` with the model `source`, write the file `out`, and return the image count."""
    target = absolute(out)
    if target.suffix.lower() != ".npz":
        raise KSPDError(f"The embeddings are written as a NumPy archive. Name it {target.stem}.npz.")
    processes = Processes.launched(device)
    processes.from_main(lambda: require_new_file(target))
    samples = without_false_classes(read_data(data, split)).samples
    model = load_model(source, copy=True)
    if model.is_unfitted:
        warn(UNFITTED)
    stamps = {}
    if processes.is_main:
        stamps = {sample.path: stamp_of(sample.path) for sample in samples}
    chunks = embed_samples(Runner.of(model, processes), samples, [])
    if not processes.is_main:
        # `chunks` is lazy. The other processes must run it too, while the main one writes.
        for _ in chunks:
            pass

    def write() -> int:
        return write_vectors(target, chunks, model.embedding_size, fingerprint(model), stamps)

    return processes.from_main(write)
