# A persistent shell. The agent puts a command and two FIFOs in the folder $1, and writes a line to
# descriptor 250; the status goes back on 251. The state is saved after every command, so that a
# new shell can carry on when a command ends this one.

__qsbx_folder=$1
set --

__qsbx_save() {
    {
        builtin printf 'builtin cd -- %q\n' "$PWD"
        builtin declare -p
        builtin declare -f
        builtin alias -p
        builtin shopt -p
        builtin umask -p
        builtin shopt -po errexit nounset pipefail xtrace noglob noclobber allexport
        builtin printf '#end\n'
    } >|"$__qsbx_folder/state"
}

__qsbx_next() {
    __qsbx_status=$?
    if [[ -n ${__qsbx_line-} ]]; then
        __qsbx_save
        builtin printf '%s\n' "$__qsbx_status" >&251
    fi
    IFS= builtin read -r -t 1000000000 __qsbx_line <&250
}

__qsbx_return() { builtin return "$1"; }

builtin shopt -s expand_aliases
{
    if [[ -s $__qsbx_folder/restore ]]; then
        builtin unset $(builtin compgen -e)
        builtin source "$__qsbx_folder/restore" || builtin true
    fi
    __qsbx_line=
    builtin trap '__qsbx_save || builtin true' EXIT
    # The status is sent from the loop's condition, which even `continue` reaches.
    while __qsbx_next; do
        __qsbx_return "$__qsbx_status" && builtin true
        builtin eval -- "$(<"$__qsbx_folder/command")" \
            >|"$__qsbx_folder/1" 2>|"$__qsbx_folder/2" 250<&- 251>&-
    done
}
