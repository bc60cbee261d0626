import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qsbx
from qsbx._api.options import read_options
from qsbx._model import codec
from qsbx._model.network import Network
from qsbx._model.options import Options, SandboxOptions
from qsbx._model.rules import MAX_RULES, normalise_name, parse_rule
from qsbx._net.policy import Denied, Policy
from qsbx._net.uplink import Proxy, is_own
from tests.support.network import PUBLIC


def options(**given):
    return read_options(given, SandboxOptions.__annotations__)


def verdict(allow, host, address=None, port=443, **pins):
    """Return "by name", "freely" or the reason for a denial."""
    network = Network(allow=options(allow=allow).allow, extra_hosts=pins)
    policy = Policy(network, lambda address: str(address) == "93.184.216.99")
    try:
        by_name = policy.check(host, ipaddress.ip_address(address or host), port)
    except Denied as denied:
        return denied.reason
    return "by name" if by_name else "freely"


@pytest.mark.parametrize(
    ("typed", "rule"),
    [
        ("  Example.COM. ", "example.com"),
        ("BÜCHER.test", "xn--bcher-kva.test"),
        ("*.Good.Test:443", "*.good.test:443"),
        ("HTTPS://Example.com/", "example.com:443"),
        ("http://example.com:8080", "example.com:8080"),
        ("example.com/", "example.com"),
        ("192.0.2.7/32:22", "192.0.2.7:22"),
        ("10.0.0.0/8:5432", "10.0.0.0/8:5432"),
        ("2001:DB8::0:1", "2001:db8::1"),
        ("[2001:db8::/32]:80", "[2001:db8::/32]:80"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("*:443", "*:443"),
    ],
)
def test_a_rule_is_read_as_people_type_it(typed, rule):
    assert options(allow=[typed]).allow == options(allow=rule).allow == (rule,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_crlf_comments_and_a_byte_order_mark(tmp_path, encoding):
    path = tmp_path / "rules"
    path.write_bytes("# mirrors\r\nA.test  # one\r\n\r\n\tb.test, a.test,\r\n".encode(encoding))
    assert options(allow=path).allow == options(allow=[path]).allow == ("a.test", "b.test")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("https://example.com/team/repo", "has a path.*\n.*write example.com:443"),
        ("gopher://example.com", "port of gopher"),
        ("udp://example.com", "needs a host and a port"),
        ("udp://https://example.com", "needs a host and a port"),
        ("*. example.com", "space"),
        ("*example.com", "wildcard"),
        ("a.*.test", "wildcard"),
        ("a..test", "empty"),
        (".example.com", "empty"),
        ("a\x00.test", "control"),
        ("a\u200b.test", "invisible"),
        ("a" * 64 + ".test", "too long"),
        ("example.com:0", "port"),
        ("example.com:https", "port"),
        ("10.0.0.1/8", "start of its subnet.*\n.*10.0.0.0/8"),
        ("10.0.0.0/33", "prefix length"),
        ("0x7f.1", "number"),
        ("010.0.0.1", "number"),
        ("fe80::1%eth0", "character"),
        ("good.test\nbad name", "line 2"),
        (True, "list of rules"),
        ([7], "must be text"),
        ([f"h{n}.test" for n in range(MAX_RULES + 1)], "more than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_rule_names_its_cause(typed, cause):
    with pytest.raises(qsbx.InvalidOption, match=cause):
        options(allow=typed)


@given(st.text("aB1.*:/[]-_ ü#,x\n", max_size=14) | st.text(max_size=20))
def test_any_text_is_an_error_or_rules_that_read_back_the_same(text):
    try:
        rules = options(allow=text).allow
    except qsbx.InvalidOption:
        return
    assert tuple(str(parse_rule(rule)) for rule in rules) == rules


@given(st.from_regex(r"[a-z]{1,5}(\.[a-z]{1,5}){0,2}", fullmatch=True))
def test_wildcards_match_whole_labels(prefix):
    assert verdict("*.good.test", normalise_name(f"{prefix}.GOOD.test."), PUBLIC) == "by name"
    for other in (f"{prefix}good.test", "good.test", f"x.good.test.{prefix}"):
        assert verdict("*.good.test", other, PUBLIC) == f"no rule allows {other}"


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        *((each, "loopback") for each in ("127.0.0.1", "127.9.9.9", "::1", "64:ff9b::7f00:1")),
        *((each, "private") for each in ("10.1.2.3", "172.31.0.1", "100.64.0.1", "fd12::1")),
        *((each, "link-local") for each in ("169.254.1.1", "fe80::1")),
        *((each, "metadata") for each in ("169.254.169.254", "168.63.129.16", "fd00:ec2::254")),
        *((each, "reserved") for each in ("0.0.0.0", "::", "224.0.0.1", "2002:a00:1::", "::a00:1")),
        ("93.184.216.99", "own"),
    ],
)
def test_what_is_not_public_must_be_named_by_address_or_pinned(address, kind):
    broad = ["*", "0.0.0.0/0", "::/0", "a.test"]
    assert kind in verdict(broad, address)
    assert kind in verdict(broad, "a.test", address)
    assert verdict([address], address) == "freely"
    assert verdict([address, "a.test"], "a.test", address) == "by name"
    assert verdict(["a.test"], "a.test", address, **{"a.test": address}) == "by name"
    assert verdict([], "a.test", address, **{"a.test": address}) == "no rule allows a.test"


@given(st.ip_addresses())
def test_everything_admits_only_what_python_too_calls_global(address):
    if verdict("*", str(address)) == "freely":
        assert address.is_global and not address.is_multicast


def test_subnets_and_ports():
    assert verdict("10.0.0.0/8:5432", "10.1.1.1", port=5432) == "freely"
    assert "private" in verdict("10.0.0.0/8:5432", "10.1.1.1", port=22)
    assert "metadata" in verdict("169.254.0.0/16", "169.254.169.254")
    assert verdict("a.test:443", "a.test", PUBLIC, 80) == "a.test is allowed, but not on port 80"
    assert verdict("a.test", PUBLIC) == f"no rule allows {PUBLIC}"
    assert verdict("*", "a.test", PUBLIC) == verdict("*", "64:ff9b::5db8:d822") == "freely"
    assert verdict("*", "db.internal", PUBLIC) == "no rule allows db.internal"


def test_udp_takes_a_rule_of_its_own_which_admits_no_tcp():
    rules = options(allow="UDP://A.Test.:53, udp://10.0.0.0/8:5, udp://[::1]:7, b.test, *:9").allow
    assert rules[:3] == ("udp://a.test:53", "udp://10.0.0.0/8:5", "udp://[::1]:7")
    policy, public = Policy(Network(allow=rules), lambda _: False), ipaddress.ip_address(PUBLIC)
    cases = [("a.test", 53), ("a.test", 54), ("b.test", 53), (PUBLIC, 9)]
    assert [policy.admits(h, public, p, udp=True) for h, p in cases] == [True, False, False, False]
    assert [policy.admits(h, public, p) for h, p in cases] == [False, False, True, True]
    with pytest.raises(qsbx.InvalidOption, match="UDP"):
        qsbx.Secret("value", hosts=["udp://a.test:443"])


def test_the_host_knows_its_own_address():
    assert is_own(ipaddress.ip_address("127.0.0.1"))


@pytest.mark.parametrize(
    "given",
    [
        {"extra_hosts": {"a.test": "b.test"}},
        {"extra_hosts": ["a.test"]},
        {"ca_certs": "/etc/ssl/corporate.pem"},
        {"private_network": "no good"},
        {"max_connections": 0},
        {"max_lookups": 1.5},
        {"bandwidth": 1000},
        {"bandwidth": "1B"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(given):
    with pytest.raises(qsbx.InvalidOption, match=next(iter(given))):
        options(**given)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: qsbx.Secret("hunter2\n", hosts=["a.test"]),
        lambda: qsbx.Secret(b"hunter2", hosts=["a.test"]),
        lambda: qsbx.Secret("hunter2", hosts=["*"]),
        lambda: qsbx.Secret("hunter2", hosts=["10.0.0.1"]),
        lambda: qsbx.Secret("hunter2", hosts=[]),
        lambda: options(secrets={"KEY": "hunter2"}),
        lambda: options(secrets="hunter2"),
        lambda: options(allow="https://me:hunter2@a.test/"),
        lambda: Proxy.parse("socks5://me:hunter2@a.test"),
        lambda: Proxy.parse("http://me:hunter2"),
    ],
)
def test_no_error_quotes_a_credential(mistake):
    with pytest.raises(qsbx.InvalidOption) as caught:
        mistake()
    assert "hunter2" not in str(caught.value)


def test_a_secret_reaches_another_owner_and_no_repr():
    given = options(secrets={"KEY": qsbx.Secret("hunter2", hosts="A.test", ttl="1h")})
    assert codec.load(Options, codec.dump(given)).secrets["KEY"].value == "hunter2"
    assert "hunter2" not in repr(given)


def test_a_private_key_beside_a_certificate_is_left_behind(authority, tmp_path):
    authority.context("a.test")
    both = tmp_path / "server.pem"
    assert "PRIVATE KEY" in both.read_text()
    pem = options(ca_certs=[both, authority.pem]).ca_certs
    assert pem.count("BEGIN CERTIFICATE") == 2 and "PRIVATE" not in pem
