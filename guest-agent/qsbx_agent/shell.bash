# A persistent shell. The agent puts a command and two FIFOs in the folder $1, and writes a line to
# descriptor 250; the status goes back on 251. The state is saved after every command, so that a
# new shell can carry on when a command ends this one.

readonly __qsbx_folder=$1
set --

# Options such as extglob come first, since they decide how the functions are parsed.
__qsbx_save() {
    builtin unset __qsbx_command
    {
        builtin shopt -p
        builtin printf 'builtin cd -- %q || builtin cd /; builtin export PWD\n' "${PWD-/}"
        builtin declare -p
        builtin declare -f
        builtin alias -p
        builtin umask -p
        builtin shopt -po errexit nounset pipefail xtrace noglob noclobber allexport
        builtin printf '#end\n'
    } >|"$__qsbx_folder/state"
}

# Report on the last command and wait for the next. Succeed if there is none.
__qsbx_finished() {
    __qsbx_status=$?
    if [[ ${__qsbx_status_is_due-yes} == yes ]]; then
        __qsbx_save
        builtin printf '%s\n' "$__qsbx_status" >&251
    fi
    builtin unset __qsbx_status_is_due
    IFS= builtin read -r -t 1000000000 __qsbx_command <&250 || builtin return 0
    __qsbx_command=$(<"$__qsbx_folder/command")
    builtin export -n __qsbx_command __qsbx_status
    builtin return 1
}

__qsbx_return() { builtin return "$1"; }

builtin shopt -s expand_aliases
{
    if [[ -s $__qsbx_folder/restore ]]; then
        builtin unset $(builtin compgen -e)
        builtin source "$__qsbx_folder/restore" || builtin true
    fi
    builtin readonly -f __qsbx_save __qsbx_finished __qsbx_return
    builtin trap '__qsbx_save || builtin true' EXIT
    __qsbx_status_is_due=no
    # The status is sent from the loop's condition, which even `continue` reaches. After `set -n`
    # every command succeeds without running, which ends an `until` but never a `while`.
    until __qsbx_finished; do
        __qsbx_return "$__qsbx_status" && builtin true
        builtin eval -- "$__qsbx_command" \
            >|"$__qsbx_folder/1" 2>|"$__qsbx_folder/2" 250<&- 251>&-
    done
}
