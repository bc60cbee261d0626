import { NOTHING } from "../format";

interface Props {
  title: string;
  /** A null leaves a gap. */
  points: [at: number, value: number | null][];
  top: number;
  show: (value: number) => string;
  isBars?: boolean;
}

const [WIDTH, HEIGHT] = [300, 80];
const LEAST_SECONDS = 60;

export function Chart({ title, points, top, show, isBars }: Props) {
  const [last, now] = points.at(-1) ?? [0, null];
  const seconds = Math.max(last - (points[0]?.[0] ?? 0), LEAST_SECONDS);
  const x = (at: number) => WIDTH - ((last - at) / seconds) * WIDTH;
  const y = (value: number) => HEIGHT - Math.min(value / (top || 1), 1) * (HEIGHT - 2);
  const runs: [number, number][][] = [[]];
  for (const [at, value] of points) {
    if (value === null) runs.push([]);
    else runs.at(-1)!.push([x(at), y(value)]);
  }
  const shapes = isBars
    ? points.map(([at, value], index) => (
        <rect
          x={WIDTH - 15 * (points.length - index)}
          y={y(value!)}
          width={11}
          height={HEIGHT - y(value!)}
        >
          <title>{`${show(value!)}, at ${new Date(at * 1000).toLocaleTimeString()}`}</title>
        </rect>
      ))
    : runs
        .filter((run) => run.length)
        .map((run) => (
          <>
            <polygon
              points={`${run[0]![0]},${HEIGHT} ${run.join(" ")} ${run.at(-1)![0]},${HEIGHT}`}
            />
            <polyline points={run.join(" ")} />
          </>
        ));
  return (
    <section class="card chart" aria-label={title}>
      <h2>{title}</h2>
      <strong>{now === null ? NOTHING : show(now)}</strong>
      <svg
        viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`${title} over time`}
      >
        {shapes}
      </svg>
      <p class="dim scale">
        <span>{isBars ? "Wakes seen by this page" : `Last ${Math.round(seconds / 60)} min`}</span>
        <span>{top ? `up to ${show(top)}` : ""}</span>
      </p>
    </section>
  );
}
