# Completion for koja, in bash 4 or later.
_koja() {
    local kind candidate
    COMPREPLY=()
    {
        read -r kind
        while IFS=$'\t' read -r candidate _; do COMPREPLY+=("$candidate"); done
    } < <(printf '%s\0' "${COMP_LINE:0:COMP_POINT}" "$2" | "${1/#\~\//$HOME/}" completion bash --answer 2>/dev/null)
    if [[ $kind == paths && ${#COMPREPLY[@]} == 0 ]]; then
        compopt -o default
    elif [[ $kind == paths ]]; then  # the word is a start of `last`, so compgen has nothing to expand
        compopt -o filenames
        mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "$2")
    elif [[ ${COMPREPLY[0]-} == *[=.] ]]; then
        compopt -o nospace
    fi
}
complete -F _koja koja
