# Completion for koja. The condition asks koja once, for both rules.
function __koja_ask
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l word (commandline --current-token --cut-at-cursor | string unescape)
    set -l program (string replace --regex '^~/' "$HOME/" -- $words[1])
    set -g __koja_answer
    command --query $program; or return
    set __koja_answer (printf '%s\0' $words "$word" | $program completion fish --answer 2>/dev/null)
end

complete --command koja --erase
complete --command koja --no-files
complete --command koja --condition __koja_ask --arguments '$__koja_answer[2..]'
complete --command koja --condition __koja_ask --condition 'test "$__koja_answer[1]" = paths' --force-files
