"""Downloads, from a server that each test starts on the loopback address."""

import dataclasses
import hashlib
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.data.layouts import dog_xml
from tests.data.samples import noise
from toan.data import download, downloads, load_images, open_dataset
from toan.errors import InputError


def archive(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def photo():
    noise().save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


CUB = {
    "attributes.txt": b"stray",
    "CUB_200_2011/classes.txt": b"1 001.Wren",
    "CUB_200_2011/images.txt": b"1 001.Wren/a.jpg",
    "CUB_200_2011/image_class_labels.txt": b"1 1",
    "CUB_200_2011/bounding_boxes.txt": b"1 0 0 9 9",
    "CUB_200_2011/images/001.Wren/a.jpg": photo(),
}
ARCHIVES = {
    "CUB_200_2011.tgz": archive(CUB, "w:gz"),
    "images.tar": archive({"Images/n01-pug/n01_1.jpg": photo()}),
    "annotation.tar": archive({"Annotation/n01-pug/n01_1": dog_xml((0, 0, 9, 9)).encode()}),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path[1:])
        if body is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.cut_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Every source points here, with the checksums of what was last published."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.cut_at = {}, [], None

    def publish(files):
        server.files.update(files)
        for name, source in list(downloads.SOURCES.items()):
            sums = {file: hashlib.md5(server.files[file]).hexdigest() for file in source.archives}
            url = f"http://127.0.0.1:{server.server_port}/"
            local = dataclasses.replace(source, url=url, archives=sums)
            monkeypatch.setitem(downloads.SOURCES, name, local)

    server.publish = publish
    publish(ARCHIVES)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def left_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


@pytest.mark.parametrize(("name", "top"), [("cub", "CUB_200_2011"), ("dogs", "stanford_dogs")])
def test_a_download_is_ready_to_train_on_and_is_not_repeated(tmp_path, server, name, top):
    folder, archives = tmp_path / "new" / "data", list(downloads.SOURCES[name].archives)
    assert download(name, folder) == folder / top
    assert left_in(folder) == sorted([top, *archives])
    catalog = open_dataset(folder, crop=True)
    assert (catalog.name, load_images(catalog, catalog.classes, 4).counts) == (name, (1,))

    (folder / top / "mine.txt").touch()
    assert download(name, folder) == folder / top
    assert (folder / top / "mine.txt").exists()
    assert server.requests == [f"/{file}" for file in archives]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("changed", "has MD5"), ("cut", "cut short"), ("gone", r"cannot download .*\.tgz.*404")],
)
def test_a_failed_download_leaves_nothing_and_can_be_repeated(tmp_path, server, fault, message):
    if fault == "cut":
        server.cut_at = 100
    else:
        server.files["CUB_200_2011.tgz"] = b"<html>" if fault == "changed" else None
    with pytest.raises(InputError, match=message):
        download("cub", tmp_path)
    assert left_in(tmp_path) == []
    server.files, server.cut_at = ARCHIVES, None
    assert open_dataset(download("cub", tmp_path)).classes == ("001.Wren",)


def test_downloads_at_once_fetch_once_and_each_gets_the_whole_set(tmp_path, server):
    def classes(_):
        return open_dataset(download("dogs", tmp_path), crop=True).classes

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classes, range(4))) == [("n01-pug",)] * 4
    assert sorted(server.requests) == ["/annotation.tar", "/images.tar"]


def test_an_archive_that_is_already_there_is_verified_and_used(tmp_path, server):
    (tmp_path / "CUB_200_2011.tgz").write_bytes(b"mine")
    with pytest.raises(InputError, match="move it away"):
        download("cub", tmp_path)
    assert (tmp_path / "CUB_200_2011.tgz").read_bytes() == b"mine"

    (tmp_path / "CUB_200_2011.tgz").write_bytes(ARCHIVES["CUB_200_2011.tgz"])
    (tmp_path / ".CUB_200_2011.partial/CUB_200_2011/half").mkdir(parents=True)  # a killed run's
    assert not (download("cub", tmp_path) / "half").exists()
    assert server.requests == []


def test_unpacking_needs_no_filter_of_newer_pythons(tmp_path, monkeypatch):
    for method in ("extract", "extractall"):
        monkeypatch.delattr(tarfile.TarFile, method)
    assert (download("cub", tmp_path) / "images/001.Wren/a.jpg").read_bytes() == photo()


def test_an_archive_with_a_link_is_refused(tmp_path, server):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        link = tarfile.TarInfo("CUB_200_2011/images")
        link.type, link.linkname = tarfile.SYMTYPE, ".."
        tar.addfile(link)
    server.publish({"CUB_200_2011.tgz": buffer.getvalue()})
    with pytest.raises(InputError, match="images is not a file or folder"):
        download("cub", tmp_path)


def test_an_archive_cannot_write_outside_its_folder(tmp_path, server):
    server.publish({"CUB_200_2011.tgz": archive({**CUB, "../outside.txt": b""}, "w:gz")})
    with pytest.raises(InputError, match=r"cannot unpack .*outside\.txt"):
        download("cub", tmp_path)
    assert left_in(tmp_path) == ["CUB_200_2011.tgz"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cars", r"cars_annos\.mat"),
        ("nabirds", r"dl\.allaboutbirds\.org/nabirds"),
        ("cats", "'cats'; choose from cub, dogs, cars, nabirds"),
    ],
)
def test_other_data_sets_get_directions(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        download(name, tmp_path)
