"""The tenants file: what it means, and how each fault in it is reported."""

import hashlib

import pytest

from lora_cache import InvalidArgumentError, PermissionDeniedError, UnauthenticatedError
from lora_cache.tenants import TenantSettings, TenantsFile
from server.access import Access

DIGEST = hashlib.sha256(b"hashed-secret").hexdigest()
GOOD = f"""# Our customers
[tenants.acme]
keys = [
    "acme-secret",
    "sha256:{DIGEST}",
]
admin_keys = ["acme-admin-secret"]
weight = 2
max_requests = 64
max_adapter_bytes = "10GiB"

[tenants.beta]
keys = ["beta-secret"]
"""


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "tenants.toml").write_text(GOOD)
    return path


@pytest.mark.parametrize("text", [GOOD, "\ufeff" + GOOD.replace("\n", "\r\n"), GOOD.replace(DIGEST, DIGEST.upper())])
def test_each_key_names_its_tenant(path, text):
    path.write_bytes(text.encode())
    access = Access(admin_key="operator", tenants=path)
    assert [*access.tenants.current.by_name.values()] == [
        TenantSettings("acme", 2, 64, 10 * 2**30),
        TenantSettings("beta", 1, None, None),
    ]
    for key, tenant in {"acme-secret": "acme", "hashed-secret": "acme", "beta-secret": "beta"}.items():
        assert access.check(f"Bearer {key}", admin=False) == tenant
        with pytest.raises(PermissionDeniedError):
            access.check(f"Bearer {key}", admin=True)
    for admin in (False, True):
        assert access.check("Bearer acme-admin-secret", admin=admin) == "acme"
        assert access.check("Bearer operator", admin=admin) == ""
        for header in (None, "Bearer ", f"Bearer sha256:{DIGEST}", f"Bearer {DIGEST}"):
            with pytest.raises(UnauthenticatedError):
                access.check(header, admin=admin)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("weight = 2", "weight = 0", 8, "weight must be a number"),
        ("weight = 2", "weight = nan", 8, "weight must be a number"),
        ("weight = 2", "weight = true", 8, "weight must be a number"),
        ("weight = 2", "wieght = 2", 8, "'wieght' is not one of"),
        ("weight = 2", "weight 2", 8, "not valid TOML"),
        ("= 64", "= 0", 9, "at least 1"),
        ("= 64", '= "64"', 9, "whole number"),
        ("10GiB", "10G", 10, "Did you mean 10GiB"),
        ('"10GiB"', "-1", 10, "max_adapter_bytes cannot be"),
        (DIGEST, DIGEST[1:], 3, "entry 2 of keys must have 64"),
        (DIGEST, hashlib.sha256().hexdigest(), 3, "an empty key"),
        ('["beta-secret"]', '"beta-secret"', 13, "must be a list"),
        ('["beta-secret"]', '[""]', 13, "entry 1 of keys is empty"),
        ('["beta-secret"]', '["beta-secret"', 13, "not valid TOML"),
        ("beta-secret", "hashed-secret", 13, "a key that 'acme' has too"),
        ("beta-secret", "operator-secret", 13, "a key that the operator has too"),
        ('keys = ["beta-secret"]', "weight = 1", 12, "neither keys nor admin_keys"),
        ("tenants.beta", "tenant.beta", 12, "belongs under a heading"),
        ("tenants.beta", "tenants.acme", 12, "not valid TOML"),
        ("tenants.beta", "tenants.ACME", 12, "differ only in case"),
        ("tenants.beta", 'tenants."../beta"', 12, "cannot be a tenant's name"),
        ("tenants.beta", "tenants." + "b" * 41, 12, "cannot be a tenant's name"),
        ("beta-secret", "b\udce9ta-secret", 13, "not UTF-8"),
        (GOOD, "", 1, "there is no tenant"),
    ],
)
def test_a_fault_is_refused_by_line_and_the_old_tenants_stay(path, old, new, line, cause):
    file = TenantsFile(path, ["operator-secret"])
    before = file.current
    path.write_text(GOOD.replace(old, new), errors="surrogateescape")
    with pytest.raises(InvalidArgumentError, match=rf"tenants\.toml.*line {line}\b") as refusal:
        file.reload()
    assert cause in str(refusal.value) and "secret" not in str(refusal.value)
    assert file.current is before
