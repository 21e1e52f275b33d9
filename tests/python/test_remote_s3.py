"""S3: signatures beside botocore's, AWS's settings, SeaweedFS, and kvikIO's `RemoteFile`."""

import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from fetching import redirect
from machine import MIB
from places import assert_same_model
from references import assert_same, noise, random_model, reference_save_shards
from web import Reply, s3_error

import headrace as hr
from headrace.kvikio import RemoteEndpointType, RemoteFile, defaults, infer_remote_endpoint_type

pytest.importorskip("boto3")

ROOT = Path(__file__).parents[2]
DATA = noise(9 * MIB + 1)
KEYS = ["plain", "day=1/a=b.bin", "a b+c", "100%/%41", "größe/日本", "a?b#c&d", "(x)!*'~,;:@$"]
seaweed = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/harness/seaweed.py")))


def read(url, device="cpu"):
    with hr.File(url) as file:
        file.read(memory := hr.empty(file.size, "uint8", device=device))
    return memory.numpy().tobytes()


def assert_signed(web, key_id, secret, token=None, region="us-east-1"):
    """That botocore gives the last request the same signature, with all its headers of AWS's."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    sent = web.requests[-1]
    address = web.origin + sent.target if sent.target.startswith("/") else sent.target
    names = [name for name in sent.headers if re.fullmatch("host|range|x-amz-.*", name.lower())]
    request = AWSRequest("GET", address, {n: sent.headers[n] for n in names})
    request.context["timestamp"] = sent.headers["X-Amz-Date"]
    signer = S3SigV4Auth(Credentials(key_id, secret, token), "s3", region)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert sent.headers["Authorization"].endswith(f"Signature={signer.signature(text, request)}")
    assert f"Credential={signer.scope(request)}," in sent.headers["Authorization"]
    assert sent.headers.get_all("x-amz-content-sha256") == [signer.payload(request)]
    assert sent.headers["x-amz-security-token"] == token


@pytest.mark.parametrize("token", [None, "to/ken+=="])
@pytest.mark.parametrize("key", [*KEYS, "a//b", "a/../b/.", "line\nend"])
def test_path_and_signature_are_botocores(web, settings, key, token):
    settings(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="se/cr:et+", AWS_SESSION_TOKEN=token)
    web.put(f"bucket/{key}", b"abc")
    assert read(f"s3://bucket/{key}") == b"abc"
    assert_signed(web, "id", "se/cr:et+", token)
    theirs = seaweed.client(web.origin).generate_presigned_url(
        "get_object", {"Bucket": "bucket", "Key": key}
    )
    assert web.origin + web.requests[-1].target == theirs.partition("?")[0]


def test_a_redirect_with_a_query_is_signed_as_by_botocore(web, settings):
    settings(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret")
    target = web.put("moved", b"abc") + "?b=2&a-b=%2F&a=1&flag"
    web.meddle = lambda request, _: request.name != "moved" and redirect(target, 307)
    assert read("s3://bucket/key") == b"abc"
    assert_signed(web, "id", "secret")


def write_aws_file(home, name, text):
    (home / ".aws").mkdir(exist_ok=True)
    (home / ".aws" / name).write_text(f"[default]\n{text}\n")


@pytest.mark.parametrize("style", ["virtual", "path", "auto"])
def test_the_addressing_style_gives_botocores_address(web, settings, tmp_path, style):
    import boto3

    write_aws_file(tmp_path, "config", f"s3 =\n  addressing_style = {style}")
    settings(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret", http_proxy=web.origin)
    web.meddle = lambda *_: Reply(200, {}, b"abc")
    for endpoint, buckets in (
        ("http://localhost:1/root/", ["models", "a.b.c", "ab", "Abc", "a-.b", "a..b", "1.2.3.4"]),
        ("http://127.0.0.1:1", ["models"]),
    ):
        settings(AWS_ENDPOINT_URL=endpoint)
        client = boto3.Session().client("s3")
        for bucket in buckets:
            assert read(f"s3://{bucket}/a/b") == b"abc"
            theirs = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "a/b"})
            assert web.requests[-1].target == theirs.partition("?")[0]
            assert_signed(web, "id", "secret")
    RemoteFile.open_s3_url("http://localhost:1/models/key")
    assert web.requests[-1].target == "http://localhost:1/models/key"


@pytest.mark.parametrize(
    ("credentials", "config", "variables"),
    [
        ("aws_security_token = old", "", {}),
        ("aws_security_token = old\naws_session_token = new", "", {}),
        ("", "aws_security_token = another key's", {}),
        ("", "", {"AWS_SECURITY_TOKEN": "old"}),
        ("", "", {"AWS_SECURITY_TOKEN": "old", "AWS_SESSION_TOKEN": "new"}),
    ],
)
def test_the_session_token_is_botocores(web, settings, tmp_path, credentials, config, variables):
    import boto3

    key = "aws_access_key_id = id\naws_secret_access_key = secret\n"
    write_aws_file(tmp_path, "credentials", key + credentials)
    write_aws_file(tmp_path, "config", config)
    if variables:
        settings(AWS_ACCESS_KEY_ID="other", AWS_SECRET_ACCESS_KEY="secret", **variables)
    web.put("bucket/key", b"abc")
    read("s3://bucket/key")
    theirs = boto3.Session().get_credentials()
    assert_signed(web, theirs.access_key, theirs.secret_key, theirs.token)


def test_an_expired_token_is_a_denial_also_in_the_middle_of_a_read(web):
    web.put("bucket/key", DATA[:MIB])
    file = hr.File("s3://bucket/key")
    web.meddle = lambda *_: s3_error(400, "ExpiredToken")
    for call in (lambda: file.read(bytearray(MIB)), lambda: hr.load("s3://bucket/model/")):
        with pytest.raises(PermissionError, match=r"token has expired.*Set a new key"):
            call()


@pytest.mark.parametrize(
    ("bucket", "kind"),
    [
        ("models--use1-az4--x-s3", "S3 Express"),
        ("models--use1-az4--xa-s3", "S3 Express"),
        ("models--op-s3", "Outposts"),
        ("arn:aws:s3:us-east-1:123456789012:accesspoint/models", "ARN"),
    ],
)
def test_buckets_that_are_signed_in_another_way_are_refused_by_name(web, bucket, kind):
    with pytest.raises(hr.UnsupportedError, match=f"{kind}.*pre-signed"):
        read(f"s3://{bucket}/key")
    assert not web.requests


@pytest.mark.parametrize("encoding", ["plain", "as Windows saves it"])
def test_profiles_come_from_the_files_and_variables_win(web, settings, tmp_path, encoding):
    files = {
        "credentials": "# Keys\n[default]\naws_access_key_id = a\naws_secret_access_key=b\n\n"
        "[work]\nAWS_ACCESS_KEY_ID = c\naws_secret_access_key = d#;\naws_session_token = e==\n",
        "config": f"[default]\nendpoint_url = {web.origin}/\n; region = no\n"
        "[profile work]\ns3 =\n  region = no\nregion = eu-west-1 # EU\nservices = own\t; ours\n"
        f"[services own]\ns3 =\n  endpoint_url = {web.origin}\n",
    }
    (tmp_path / ".aws").mkdir()
    for name, text in files.items():
        saved = text if encoding == "plain" else "\ufeff" + text.replace("\n", "\r\n")
        (tmp_path / ".aws" / name).write_bytes(saved.encode())
    web.put("bucket/key", b"abc")
    # Were the files' endpoint missed, the request would still stay on loopback.
    settings(AWS_ENDPOINT_URL=None, https_proxy=web.origin)
    for variables, signer in (
        ({}, ("a", "b")),
        ({"AWS_PROFILE": "work"}, ("c", "d#;", "e==", "eu-west-1")),
        ({"AWS_DEFAULT_REGION": "ap-south-1"}, ("c", "d#;", "e==", "ap-south-1")),
        ({"AWS_ACCESS_KEY_ID": "f", "AWS_SECRET_ACCESS_KEY": "g"}, ("f", "g", None, "ap-south-1")),
    ):
        settings(**variables)
        assert read("s3://bucket/key") == b"abc"
        assert_signed(web, *signer)


def test_with_no_key_nothing_is_signed_and_a_refusal_says_so(web):
    web.meddle = lambda *_: s3_error(403, "AccessDenied")
    with pytest.raises(PermissionError, match="No AWS key was found"):
        read("s3://bucket/key")
    assert [request.headers["Authorization"] for request in web.requests] == [None]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": "id"}, "half of an AWS key"),
        ({"AWS_PROFILE": "nobody"}, "no profile 'nobody'"),
        ({"AWS_REGION": "a.example/"}, "no region's name"),
        ({"AWS_ENDPOINT_URL_S3": "127.0.0.1:0"}, "not a plain http or https URL"),
    ],
)
def test_settings_that_cannot_work_are_named(web, settings, variables, cause):
    settings(**variables)
    with pytest.raises(ValueError, match=cause):
        read("s3://bucket/key")
    assert not web.requests


@pytest.mark.parametrize(
    "refusal",
    [
        s3_error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1"),
        s3_error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
    ],
)
def test_a_wrong_region_is_put_right(web, settings, refusal):
    settings(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret")
    web.put("bucket/key", DATA[:MIB])
    web.meddle = lambda request, _: "eu-west" not in request.headers["Authorization"] and refusal
    assert read("s3://bucket/key") == DATA[:MIB]
    assert len(web.requests) == 3
    assert_signed(web, "id", "secret", region="eu-west-1")


def test_a_region_may_have_capitals(web, settings):
    settings(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret", AWS_REGION="RegionOne")
    web.put("bucket/key", b"abc")
    assert read("s3://bucket/key") == b"abc"
    assert_signed(web, "id", "secret", region="RegionOne")


@pytest.mark.parametrize("url", ["s3://bucket", "s3://bucket/"])
def test_a_buckets_listing_is_not_taken_for_an_object(web, url):
    web.meddle = lambda *_: Reply(200, {}, b"<ListBucketResult/>")
    with pytest.raises(FileNotFoundError, match="names a bucket"):
        read(url)


def test_a_region_that_stays_wrong_is_named(web):
    web.meddle = lambda *_: s3_error(301, "Moved", x_amz_bucket_region=f"r-{len(web.requests)}")
    with pytest.raises(hr.StorageError, match="in the region r-2, not r-1"):
        read("s3://bucket/key")


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    program = seaweed.find_program()
    if program is None:
        pytest.skip("SeaweedFS is not installed: scripts/setup gets it where there is micromamba")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in seaweed.variables("http://127.0.0.1:0").items():
            patch.setenv(name, value)
        with seaweed.serve(program, tmp_path_factory.mktemp("s3")) as address:
            seaweed.client(address).put_object(Bucket="models", Key="data", Body=DATA)
            yield address


@pytest.fixture
def s3(endpoint, settings):
    settings(**seaweed.variables(endpoint))
    return seaweed.client(endpoint)


def presign(s3, key):
    return s3.generate_presigned_url("get_object", {"Bucket": "models", "Key": key})


def test_seaweed_takes_signatures_and_presigned_urls(s3, settings, device):
    settings(HEADRACE_BEARER_TOKEN="for other servers")
    assert read("s3://models/data", device) == read(presign(s3, "data"), device) == DATA
    for size, key in enumerate(KEYS):
        s3.put_object(Bucket="models", Key=key, Body=DATA[:size])
        assert read(f"s3://models/{key}") == read(presign(s3, key)) == DATA[:size]


def test_seaweeds_refusals_are_named(s3, settings):
    with pytest.raises(FileNotFoundError, match="NoSuchKey"):
        read("s3://models/nothing")
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        hr.load("s3://nothing/llama/")
    with pytest.raises(PermissionError, match="has not expired"):
        read(presign(s3, "data").replace("/data", "/ready"))
    settings(AWS_SECRET_ACCESS_KEY="wrong")
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch"):
        read("s3://models/data")


def test_an_object_replaced_on_seaweed_is_an_error(s3):
    s3.put_object(Bucket="models", Key="changing", Body=DATA[:MIB])
    file = hr.File("s3://models/changing")
    s3.put_object(Bucket="models", Key="changing", Body=DATA[-MIB:])
    with pytest.raises(hr.FileChangedError, match="replaced"):
        file.read(bytearray(MIB))


def test_loads_reads_and_matmul_work_on_seaweed(s3, folder, device):
    shards = [random_model(3, (500, 500)), {"other": np.arange(5)}]
    reference_save_shards(shards, folder)
    np.save(folder / "a.npy", a := np.arange(40_000.0).reshape(200, 200))
    for path in folder.iterdir():
        key = path.name if path.suffix == ".npy" else f"llama/{path.name}"
        s3.put_object(Bucket="models", Key=key, Body=path.read_bytes())
    assert_same_model(hr.load("s3://models/llama", device=device), shards[0] | shards[1])
    hr.matmul("s3://models/a.npy", "s3://models/a.npy", out=folder / "c.npy")
    assert_same(np.load(folder / "c.npy"), a @ a)
    with hr.File(presign(s3, "data")) as file:
        file.read(buffer := bytearray(64), offset=4096)
    assert buffer == DATA[4096:4160]


def test_kvikios_remote_file_opens_in_every_way(s3, endpoint, settings, device):
    kind, address, signed = RemoteEndpointType, f"{endpoint}/models/data", presign(s3, "data")
    files = [
        (RemoteFile.open("s3://models/data"), kind.S3),
        (RemoteFile.open(address, kind.S3), kind.S3),
        (RemoteFile.open_s3_url(address), kind.S3),
        (RemoteFile.open(signed), kind.S3_PRESIGNED_URL),
        (RemoteFile.open(signed, allow_list=[kind.S3, kind.HTTP]), kind.HTTP),
        (RemoteFile.open_s3_presigned_url(signed, len(DATA)), kind.S3_PRESIGNED_URL),
    ]
    settings(AWS_ENDPOINT_URL_S3="http://127.0.0.1:0", AWS_SECRET_ACCESS_KEY="wrong")
    given = {"aws_secret_access_key": seaweed.SECRET, "aws_endpoint_url": endpoint}
    files.append((RemoteFile.open_s3("models", "data", **given), kind.S3))
    assert os.environ["AWS_SECRET_ACCESS_KEY"] == "wrong"
    for file, expected in files:
        with file:
            assert (file.nbytes(), file.remote_endpoint_type()) == (len(DATA), expected)
            assert "Signature" not in str(file)
            memory = hr.empty(100, "uint8", device=device)
            assert file.read(memory, file_offset=MIB) == 100
            assert file.pread(memory, 10, 2 * MIB).get() == 10
            assert memory.numpy().tobytes() == DATA[2 * MIB :][:10] + DATA[MIB + 10 :][:90]


@pytest.mark.parametrize("key", ["what?now", "a@b:c/d", "a#b", "%41/%41", "größe"])
def test_kvikios_remote_file_signs_the_address_with_the_key_that_it_is_given(web, settings, key):
    settings(AWS_ACCESS_KEY_ID="ASIA1", AWS_SECRET_ACCESS_KEY="other", AWS_SESSION_TOKEN="other")
    settings(AWS_SECURITY_TOKEN="other")
    web.put(key, b"abc")
    url = f"{web.origin}/{quote(key)}"
    file = RemoteFile.open_s3_url(url, aws_access_key_id="id", aws_secret_access_key="secret")
    assert (file.nbytes(), web.requests[-1].name) == (3, key)
    assert_signed(web, "id", "secret")


@pytest.mark.parametrize(
    ("changes", "status", "requests"),
    [
        ({"http_max_attempts": 2}, 503, 2),
        ({"http_max_attempts": 2, "http_status_codes": [404]}, 404, 2),
        ({"http_status_codes": []}, 503, 1),
    ],
)
def test_kvikios_http_settings_decide_what_is_retried(web, settings, changes, status, requests):
    settings(HEADRACE_HTTP_ATTEMPTS=3)
    web.meddle = lambda *_: Reply(status, {})
    with defaults.set(changes), pytest.raises(RuntimeError, match=str(status)):
        RemoteFile.open_http(f"{web.origin}/data")
    assert len(web.requests) == requests


def test_kvikios_http_timeout_holds_only_within_its_block(web, settings):
    settings(HEADRACE_HTTP_TIMEOUT=0.1, HEADRACE_HTTP_ATTEMPTS=1)
    web.meddle = lambda *_: Reply(503, {}, b"x", cut_at=0, stalls=True)
    with defaults.set("http_timeout", 1), pytest.raises(RuntimeError, match="stalled for 1 s"):
        RemoteFile.open_http(f"{web.origin}/data")
    with pytest.raises(RuntimeError, match=r"stalled for 0\.1 s"):
        RemoteFile.open_http(f"{web.origin}/data")


def test_kvikios_remote_file_fails_with_kvikios_types(web):
    url = web.put("data", b"abc")
    assert infer_remote_endpoint_type(url) == RemoteEndpointType.HTTP
    with pytest.raises(ValueError, match="only 3 bytes"):
        RemoteFile.open_http(url).read(bytearray(2), file_offset=2)
    for call, cause in (
        (lambda: RemoteFile.open_s3_public(url + "x"), "404"),
        (lambda: RemoteFile.open_s3_url(url + "?versionId=1"), "with a query"),
        (lambda: RemoteFile.open_http(__file__), "must begin with"),
        (lambda: RemoteFile.open(url, RemoteEndpointType.S3_PRESIGNED_URL), "fits none"),
        (lambda: RemoteFile.open(f"{web.origin}/webhdfs/v1/a"), "WebHDFS is not supported"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            call()
