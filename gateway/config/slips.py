"""Text that stands where a secret belongs and is not one.

Taken as written, another tool's way of naming a variable would be a key that anyone could guess. No message here
repeats any of the text, which may be a real secret after all.
"""

import re

HASH_PREFIX = "sha256:"


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns), re.DOTALL)


# A word that says what it holds, as in OPS_KEY or apiToken. A random secret next to never spells one.
_SECRETS_NAME = r"(?i:[a-z_]*(?:key|token|secret|password)\w*)"
# Both cases, a digit and nothing else, as in abc123XYZ: a random secret, since nobody names a variable so.
_RANDOM = r"(?=.*[a-z])(?=.*[A-Z])(?=.*[0-9])[A-Za-z0-9]+$"

# Each is narrow enough that a random password with a $, % or { in it seldom matches.
REFERENCE = _any_of(
    r"\$\s*\{",  # ${NAME:?x}, ${NAME-x}, ${env:NAME}, ${{ secrets.NAME }}, or an unclosed ${
    r"^\\?\$+\s*[(\[]|\$\(\w+\)",  # $(NAME), $(cat file)
    rf"^\\?\$+\s*(?!{_RANDOM})[A-Za-z_][\w.:/-]*[}})]?$",  # $NAME, $env:NAME
    r"(?:^|[-_:. ])\$[A-Z][A-Z0-9_]{2,}(?![A-Za-z0-9])|\$[A-Z]+_[A-Z]+",  # sk-$NAME
    r"^[A-Za-z]+[-_ ](?:\$[a-z_]{3,}|\{[A-Za-z_]{3,}\})$",  # sk-$name, sk-{name}
    rf"\${_SECRETS_NAME}|\{{{_SECRETS_NAME}\}}|%{_SECRETS_NAME}%",  # $KEY, {OPS_KEY} or %OPS_KEY%, anywhere
    r"(?:^|[-_:.])%[A-Za-z_][\w()]*%|^%\(\w+\)s$|^![A-Z_][A-Z0-9_]*!$",  # %NAME%, %env(NAME)%, %(NAME)s, !NAME!
    r"^\{\{|\{\{.*\}\}|\{%.*%\}|<%.*%>|^\(\(.*\)\)$",  # template languages
    r"^[#%@&]?\{[^{}]*\}[#%@]?$",  # {NAME}, {$NAME}, {env:NAME}, #{NAME}
    r"^`.*`$|^@\w+@$|^__[A-Z0-9_]+__$",  # a command, or a mark for sed to replace
    r"(?i:^(?:os\.|process\.|system\.|\$_?)?(?:env|environ|getenv|fromenv|from_env)\s*[:./(\[=])",  # os.environ/NAME
    r"(?i:^!(?:env|secret|vault|include|file)\w*\s)",  # a tag, in quotes
    r"(?i:^(?:file|vault|op|ref\+\w+|secretref|secretkeyref|keyring|ssm|arn:aws):)|^secrets?\.[A-Z_]+$",  # a store
    r"^@?(?:/run/|/var/run/|/etc/|~/|\./)|^ENC\[",  # a file, or a value that sops has not decrypted
)
PLACEHOLDER = _any_of(
    r"<[A-Za-z][A-Za-z _.'-]*>$|^<.*>$|^\[.*\]$",  # <your key>, sk-<key>, [redacted]
    r"^(?:\w{2,4}-)?(?:\.{3,}|\*{3,}|[xX]{4,})$",  # sk-..., ****, xxxx
    r"^(?:[A-Z][A-Z0-9]{0,15}_)+(?:KEY|TOKEN|SECRET|PASSWORD)(?:_[A-Z]{1,7})?(?:_?[0-9]{1,2})?$",  # a variable's name
    r"(?i:^(?:\w{2,4}-)?(?:your|insert|paste|put|enter)[-_ ][a-z_ -]*(?:key|token|secret|password|here)$)",
    r"(?i:^(?:(?:change|replace)[-_ ]?(?:me|this)|todo|tbd|fixme|placeholder|redacted)$)",
    r"^(?:null|NULL|None|nil|undefined|[Tt]rue|[Ff]alse)$",  # what a template prints for a missing value
)
OTHER_HASH = _any_of(
    r"(?i:sha[-_ ]?256\s*[:=])",
    r"(?i:^\W*(?:[sah]{2,4}[-_ ]?[0-9-]{0,6}(?:sum)?|md5|blake\w{1,2}|hash|hashed|digest)\s*[:=;}]\s*[0-9a-f]{32,}$)",
    r"(?i:^\W*sha[-_ ]?(?:1|256|512)[\W_]*[0-9a-f]{40,}\W*$)",
    r"^[0-9a-fA-F]{64}\s+\S+$|=\s+[0-9a-fA-F]{64}$",  # a whole line from sha256sum or openssl
    r"^\$(?:2[abxy]|[156]|apr1|argon2\w*|scrypt|pbkdf2[\w-]*)\$",  # a password hash
)

USE_A_VARIABLE = "write ${NAME} to read it from the environment"


def _found(pattern: re.Pattern[str], text: str) -> bool:
    """Also looks inside the quotes and punctuation that come along when a value is copied from a script."""
    return bool(pattern.search(text) or pattern.search(text.strip("'\",;} ")))


def in_client_key(text: str) -> str | None:
    """What is wrong with the `key` that a client must send, as the file has it."""
    way_in = f"If it really is the secret, give it through ${{NAME}}, or as {HASH_PREFIX} and its digest"
    if _found(REFERENCE, text):
        cause = "this looks like a variable or a reference in another tool's syntax, and would itself be the key"
        return f"{cause}; {USE_A_VARIABLE}. {way_in}"
    if _found(PLACEHOLDER, text):
        cause = "this looks like a placeholder, and would itself be the key"
        return f"{cause}; make one with `pacelane key`, or {USE_A_VARIABLE}. {way_in}"
    return None


def in_server_key(text: str) -> str | None:
    """The same for a secret that Pacelane sends. A placeholder is harmless there, and usual for a keyless server."""
    if _found(REFERENCE, text):
        cause = "this looks like a variable or a reference in another tool's syntax, and is sent as it stands"
        return f"{cause}; {USE_A_VARIABLE}. If it really is the secret, give it through ${{NAME}} too"
    return None


def in_hash(text: str) -> str | None:
    """What is wrong with a key that is, or was meant to be, a digest."""
    if text.startswith(HASH_PREFIX):
        is_digest = re.fullmatch(r"[0-9a-fA-F]{64}", text.removeprefix(HASH_PREFIX))
        return None if is_digest else f"write 64 hex digits after {HASH_PREFIX}"
    if OTHER_HASH.search(text):
        return (
            f"this looks like a hash without the exact prefix {HASH_PREFIX}, so the hash would itself be the key; "
            f"write {HASH_PREFIX} and the 64 hex digits of the secret's SHA-256, as `pacelane key` does"
        )
    return None
