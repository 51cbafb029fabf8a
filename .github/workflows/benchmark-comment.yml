# Posts a finished comparison on its pull request. This holds a token that can write, so it checks
# out nothing and has no shell step. The report is only ever data, and the pull request is found
# from the run, never from the report.
name: Benchmark comment

on:
  workflow_run:
    workflows: [Benchmarks, GPU benchmarks]
    types: [completed]

permissions:
  actions: read
  pull-requests: write

jobs:
  comment:
    if: contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: report
          path: ${{ runner.temp }}/report
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - uses: actions/github-script@v8
        with:
          script: |
            const fs = require("fs");
            const run = context.payload.workflow_run;
            const pulls = await github.paginate(github.rest.pulls.list, {
              ...context.repo,
              state: "open",
              head: `${run.head_repository.owner.login}:${run.head_branch}`,
            });
            const pull = pulls.find((each) => each.head.sha === run.head_sha);
            if (!pull) return core.info("The pull request has moved on or is closed.");

            const report = ["compare.md", "peers.md"]
              .map((name) => `${process.env.RUNNER_TEMP}/report/${name}`)
              .filter((path) => fs.existsSync(path))
              .map((path) => fs.readFileSync(path, "utf8"))
              .join("\n\n");
            const marker = `<!-- benchmarks ${run.workflow_id} -->`;
            const body = `${marker}\n[Full report](${run.html_url})\n\n${report}`.slice(0, 65000);

            const issue = { ...context.repo, issue_number: pull.number };
            const comments = await github.paginate(github.rest.issues.listComments, issue);
            const earlier = comments.find(
              (each) => each.user.login === "github-actions[bot]" && each.body.startsWith(marker),
            );
            if (earlier) {
              await github.rest.issues.updateComment({ ...context.repo, comment_id: earlier.id, body });
            } else {
              await github.rest.issues.createComment({ ...issue, body });
            }
