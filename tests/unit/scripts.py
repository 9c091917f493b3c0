"""Launch scripts in which all is known, and bash as the oracle of what they pass."""

import subprocess

from reftrain.config import unknown
from reftrain.subjects.megatron.job.launch import read_launch

RUN = "python pretrain_gpt.py"
KNOWN = {
    "arrays": f'A=(--a 1 # one\n --b "x y"\n)\nA+=(--c)\n{RUN} "${{A[@]}}" ${{A[@]}} --n ${{#A[@]}} ${{A[1]}}',
    "continued": f'A=" \\\n --a 1 \\\n"\nA+=" --b 2"\nA="$A --c 3"\n{RUN} \\\n  $A \\\n  --d 4',
    "defaults": f'B=\nC=c\n: ${{D:=d}}\n{RUN} --a ${{A:-1}} ${{B:-"2 3"}} ${{B-4}} ${{C:+--c $C}} $D ${{1:-5}} "$@"',
    "arithmetic": f"A=6\nB=$((A * (2 + $A) - 7 / 2))\n{RUN} --a $B $((-7 / 2)) $((-7 % 3)) $((2**10)) $((A > 2))",
    "precedence": f"{RUN} --a $((1 + 2 * 3 - 4 - 5)) $((100 / 5 / 2)) $((2 * 3 ** 2)) $(( 8*4096 ))",
    "joined": f'A=a\nB=b\nC=$A/$B/c.$A\nD=$A-$B\nE=$A$B\nF=/x/$A/$B\n{RUN} --a $C $D $E $F --b=$A "$A"/$B $A/$B/$A-x',
    "quotes": f"""A='$x "y"'\n{RUN} --a "$A" '' "" a\\ b "\\$ \\" \\n" ' z ' "é $A é" "$A $A" " $A" """,
    "trim": f"A=/x/y.tar.gz\n{RUN} --a ${{A%.*}} ${{A%%.*}} ${{A#*/}} ${{A##*/}} ${{#A}}",
    "if": (
        'A=2\nif [ $A -eq 1 ]; then B=1; elif [[ $A == 2* && -z "$U" ]]; then B=2; else B=3; fi\n'
        f'[ "$A" = 3 -o "$B" != 9 ] && C=y || C=n\nif ! test -n "$A"; then C=z; fi\n'
        f"((A > 1)) && D=1\n{RUN} --a $B $C $D"
    ),
    "case": f'A=7\ncase $A in 1|3) B=1;; "7") B=2;; *) B=3;; esac\ncase x in y*) C=1;; *) C=2;; esac\n{RUN} --a $B $C',
    "for": f'for i in 1 2 3; do [ $i = 2 ] && continue; A="$A --a$i"; done\n{RUN} $A',
    "function": f'add() {{ A="$A $1"; return; A=no; }}\nadd --a\nadd 1\ngo() {{ {RUN} $A "$@"; }}\ngo --b "2 3"',
    "eval": f"""A="{RUN} --a 'x y'"\necho $A >/dev/null\neval $A""",
    "export": f'export A=1 B="2"\ndeclare -a C=(--c 3)\nunset B\n(A=5)\n{RUN} --a $A ${{B:-4}} ${{C[*]}}',
    "redirect": f"cd . && X=1 {RUN} --a 1 2>&1 --b 2 | cat",
    "comment-ends-command": f"{RUN} --a 1 \\\n  --b 2 # --c 3\n",
    "comment-inside-command": f"{RUN} --a 1 \\\n  # --b 2 \\\n  --c 3\n",
    "dangling-backslash": f"{RUN} --a 1 \\\n\ntrue --b 2",
    "lone-backslash": f"{RUN} --a 1 \\\n\\\n--b 2\ntrue\n\\\ntrue --c",
    "escape-after-variable": f'A=a\nB=($A\\$ b)\n{RUN} --a $A\\"x ${{B[@]}}',
    "locals": f'S=1\nf() {{ local S=2 T; shift; {RUN} --a $S ${{T:-3}} ${{U:-4}} "$@"; }}\nT=5\nU=6 f x y',
    "locals-end": f"S=1\nf() {{ local S=2; }}\nU=6 f\n{RUN} --a $S ${{U:-4}}",
    "arguments": f'set -- --a 1 --b 2\nwhile [ $# -gt 0 ]; do A="$A $1=$2"; shift 2; done\n{RUN} $A',
    "status": f'no() {{ return 1; }}\nno && A=1 || A=2\nexport "B=3"\n{RUN} --a $A $B',
    "quoted-glob": f'A=abc\n[[ $A == "a*" ]] && B=1\ncase $A in "a*") B=2;; esac\n{RUN} --a ${{B:-3}} ${{A^^}} ${{A^}}',
    "unset-is-zero": f"if [[ $U -eq 1 ]] || ((U)); then A=1; else A=2; fi\n{RUN} --a $A $((1 << 4))",
    "environment": f"{RUN} --a $GIVEN ${{GIVEN:-no}}",
}


def flags_of(tmp_path, script, environment=None):
    path = tmp_path / "launch.sh"
    path.write_text(script)
    return read_launch(path, environment or {}).flags


def assert_reads_as_bash(folder, script):
    program = "python() { shift; printf '%s\\0' \"$@\"; }\n" + script
    ran = subprocess.run(["bash", "-c", program], capture_output=True, env={"GIVEN": "g", "PATH": "/usr/bin:/bin"})
    words = flags_of(folder, script, {"GIVEN": "g"})
    ours = [unknown.as_shell_sees(word) for word in words if not unknown.MARK.fullmatch(word)]
    assert ours == ran.stdout.decode().split("\0")[:-1]
