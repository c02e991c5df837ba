"""Where the published corpora come from: pinned commits and checksums."""

from pathlib import Path
from typing import NamedTuple

from keras_attn.data.corpora.downloads import data_folder, fetch

_HOST = "https://raw.githubusercontent.com"


class _Source(NamedTuple):
    repository: str
    commit: str
    folder: str
    checksums: dict[str, str]


_SOURCES = {
    "banking77": _Source(
        "PolyAI-LDN/task-specific-datasets",
        "57ec275d8078af65b7731c2a98be812d844a6d6b",
        "banking_data/",
        {
            "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
            "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
        },
    ),
    "trec": _Source(
        "harvardnlp/sent-conv-torch",
        "d61ded09c99c0199d8c5bca946cd65864de2b296",
        "data/",
        {
            "TREC.test.all": "92a6a3cede5678b447ef5f1d7ec474134fcda211e6590e6fa627b4a2c68e4566",
            "TREC.train.all": "c8183fd8c2a5cc4a9a1c56548d7c6410a8b71ed7843df9ef1f0a05cd7cf2fb3e",
        },
    ),
    "waimai": _Source(
        "SophonPlus/ChineseNlpCorpus",
        "a0b781d72158bde242c0626c9e354d2b328865ff",
        "datasets/waimai_10k/",
        {
            "waimai_10k.csv": "b8b5c11c00b51578d35937fca56e03a126b45381f1ea4b22893237cb377a26fe",
        },
    ),
    "polarity": _Source(
        "nltk/nltk_data",
        "5db857e6f7df11eabb5e5665836db9ec8df07e28",
        "packages/corpora/",
        {
            "movie_reviews.zip": (
                "a41211ae685019137410268134db6a1a14428c89b671eb83056151a878539008"
            ),
        },
    ),
    "semeval14": _Source(
        "songyouwei/ABSA-PyTorch",
        "9a7c6c1c993ad772d5f439d32af4899b6698ea67",
        "datasets/semeval14/",
        {
            "Restaurants_Test_Gold.xml.seg": (
                "9492e95146e4f650da5109a2a2da4ae9e3f2440b7fccadac2100b3c2bd9dee0a"
            ),
            "Restaurants_Train.xml.seg": (
                "179e03965ad30f9c6348b5eb3ea0f285fd6952c7914489c5539ed65ffef5c66a"
            ),
        },
    ),
    "multi30k": _Source(
        "multi30k/dataset",
        "a3d2e0d26b56f3846f66a952536ffed4e401d05a",
        "data/task1/tok/",
        {
            "test_2016_flickr.lc.norm.tok.de": (
                "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4"
            ),
            "test_2016_flickr.lc.norm.tok.en": (
                "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2"
            ),
            "train.lc.norm.tok.de": (
                "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505"
            ),
            "train.lc.norm.tok.en": (
                "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119"
            ),
            "val.lc.norm.tok.de": (
                "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00"
            ),
            "val.lc.norm.tok.en": (
                "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec"
            ),
        },
    ),
    "tatoeba": _Source(
        "Acemyzoe/nlp-translation",
        "4fc11c62c75ebf6b52ce7c2da36a878569e0a843",
        "",
        {
            "cmn-eng.zip": "b1dce06ed3dbc1691244422b84bb74501cf50f9bfd571478ec498b6e64ba02a3",
        },
    ),
}


def corpus_file(corpus: str, name: str) -> Path:
    """Return the path of one file of a published corpus, downloading it if it is not cached."""
    source = _SOURCES[corpus]
    url = f"{_HOST}/{source.repository}/{source.commit}/{source.folder}{name}"
    return fetch(url, data_folder() / corpus / name, source.checksums[name])
