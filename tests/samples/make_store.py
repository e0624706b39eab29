"""Write the samples of today's store format: python -m tests.samples.make_store"""

import tempfile
from pathlib import Path

from pvdask.io.store.manifest import FORMAT_VERSION
from tests.readers.reading import read, write

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"store-v{FORMAT_VERSION}")
    assert not folder.exists(), "a released format's sample must not change"
    with tempfile.TemporaryDirectory() as name:
        source = Path(name)
        write(
            source / "ml/ratings.dat", "1::10::4.5::1000000000\n1::20::0::1000086400\n7::20::3::1000172800\n"
        )
        write(source / "ml/movies.dat", "10::Ten::Drama\n")
        write(source / "ml/users.dat", "1::F::25::3::0\n7::::35::4::0\n")
        read(source / "ml", folder / "ratings", layout="sparse").add_layer("probe", [0], [1])
        table = write(source / "table.csv", "id,weight,colour\nb,0.1,red\na,,blue\n")
        read(table, folder / "table", layout="dense", id_column="id")
        # A block that a batch kept, and a label whose code is out of the alphabet's order.
        first = write(source / "first.csv", "n,colour\n" + "".join(f"{n % 4},red\n" for n in range(1_030)))
        read(first, folder / "appended", layout="sparse")
        read(
            write(source / "batch.csv", "n,colour\n0.1,blue\n"),
            folder / "appended",
            layout="sparse",
            mode="append",
        )
    for lock in folder.glob("*/.*.lock"):
        lock.unlink()
